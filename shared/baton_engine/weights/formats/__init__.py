"""The formats in which checkpoints store a matrix."""

from baton_engine.weights.formats.base import Weight, WeightFormat

__all__ = ["Weight", "WeightFormat"]
