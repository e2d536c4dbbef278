"""Routed experts, spread over all the ranks of a worker."""

from baton_engine.models.experts.exchange import ExpertExchange
from baton_engine.models.experts.layer import ExpertOptions, Experts

__all__ = ["ExpertExchange", "ExpertOptions", "Experts"]
