"""The ops that models are written in: PyTorch references, and kernels that compute the same."""

from baton_kernels.activations import Activations, Quantised, take_rows, unquantised
from baton_kernels.grouped import Grouped
from baton_kernels.operands import (
    CacheWrite,
    Compression,
    Entries,
    ExpertShard,
    HyperWeights,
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
    "Compression",
    "Entries",
    "ExpertShard",
    "Grouped",
    "HyperWeights",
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
