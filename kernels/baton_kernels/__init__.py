"""The ops that models are written in: PyTorch references, and kernels that compute the same."""

from baton_kernels.operands import Matrix, Norm, Paged, PagedShape, Rotation, SamplingRows, TokenMap
from baton_kernels.reference import Ops

__all__ = ["Matrix", "Norm", "Ops", "Paged", "PagedShape", "Rotation", "SamplingRows", "TokenMap"]
