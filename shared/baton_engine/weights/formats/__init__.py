"""The formats in which checkpoints store a matrix."""

from baton_engine.weights.formats.base import UNQUANTISED, Weight, WeightFormat
from baton_engine.weights.formats.block_fp8 import BLOCK_FP8

# A matrix is read by the first that recognises it, so one checkpoint may mix them.
FORMATS: tuple[WeightFormat, ...] = (BLOCK_FP8, UNQUANTISED)

__all__ = ["FORMATS", "Weight", "WeightFormat"]
