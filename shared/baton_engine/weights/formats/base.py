"""What a weight format answers: how a matrix is read, sharded, packed and dequantised."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_engine.weights.formats.stored import FLOATS, StoredMatrices
from baton_kernels import Matrix, Ops


@dataclass(frozen=True)
class Weight:
    """Rows of a matrix, or of a stack of them, as small as its checkpoint has it.

    Every part has a row for each row of the matrix, so it can be cut between any two rows.
    """

    encoding: "Encoding"
    parts: tuple[Tensor, ...]  # each [..., rows, any]

    @property
    def kind(self) -> tuple["Encoding", torch.dtype]:
        """Weights of one kind can be joined by their rows."""
        return self.encoding, self.parts[0].dtype

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Weight":
        """Rearrange any axis but the last."""
        return Weight(self.encoding, tuple(map(rearrange, self.parts)))

    def transposed(self, dtype: torch.dtype) -> "Weight":
        """Quantisation runs along rows and does not survive this, so it is widened to `dtype`."""
        return Weight(UNQUANTISED, (self.encoding.dequantise(self, dtype).mT,))


class Encoding(ABC):
    """What the parts of a `Weight` mean."""

    @property
    def column_block(self) -> int:
        """A matrix can be cut only between such blocks of columns."""
        return 1

    @abstractmethod
    def take_columns(self, weight: Weight, columns: range) -> Weight:
        """They begin with a block, and end with one or with the matrix."""

    @abstractmethod
    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """The matrix's values, as `dtype` unless they are stored as plain floats."""

    @abstractmethod
    def pack(self, weight: Weight, ops: Ops) -> Matrix:
        """Hand the weight to the back end, which keeps it in a layout of its own."""


class WeightFormat(ABC):
    """How a checkpoint stores a matrix. Several formats may be read into one encoding."""

    @abstractmethod
    def recognises(self, stored: StoredMatrices) -> bool:
        """Whether they are stored in this format."""

    @abstractmethod
    def read(self, stored: StoredMatrices) -> Weight:
        """A rank's shard of each matrix, stacked."""

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        """Of its tensors, apart from those that have the config's `dtype`."""
        return {}


class Unquantised(WeightFormat, Encoding):
    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype("weight") in FLOATS

    def read(self, stored: StoredMatrices) -> Weight:
        return Weight(self, (stored.rows("weight", stored.inputs),))

    def take_columns(self, weight: Weight, columns: range) -> Weight:
        return Weight(self, (weight.parts[0][..., columns.start : columns.stop],))

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.parts[0]

    def pack(self, weight: Weight, ops: Ops) -> Matrix:
        return ops.pack(weight.parts[0])


UNQUANTISED = Unquantised()
