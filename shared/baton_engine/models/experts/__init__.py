"""Routed experts, spread over all the ranks of a worker."""

from baton_engine.models.experts.exchange import ExpertExchange
from baton_engine.models.experts.layer import ExpertOptions, Experts
from baton_engine.models.experts.softmax_router import SoftmaxRouter

__all__ = ["ExpertExchange", "ExpertOptions", "Experts", "SoftmaxRouter"]
