"""The ops that models are written in: PyTorch references, and kernels that compute the same."""

from baton_kernels.activations import Activations, Quantised, take_rows, unquantised
from baton_kernels.grouped import Grouped
from baton_kernels.operands import (
    CacheWrite,
    ExpertShard,
    Matrix,
    Norm,
    Paged,
    PagedShape,
    Rotation,
    SamplingRows,
    TokenMap,
)
from baton_kernels.reference import Ops

__all__ = [
    "Activations",
    "CacheWrite",
    "ExpertShard",
    "Grouped",
    "Matrix",
    "Norm",
    "Ops",
    "Paged",
    "PagedShape",
    "Quantised",
    "Rotation",
    "SamplingRows",
    "TokenMap",
    "take_rows",
    "unquantised",
]
