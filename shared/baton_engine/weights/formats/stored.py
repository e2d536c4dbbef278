"""The tensors in which a checkpoint keeps a matrix, as a weight format sees them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_core.errors import StartupError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class StoredMatrices:
    """Matrices of one shape, and the shard of each that a rank needs.

    A tensor is named as within its module, such as "weight_scale". Every result is stacked, with
    one entry for each matrix.
    """

    names: list[str]  # under which the matrices would be stored if they were not quantised
    shape: tuple[int, ...]  # [outputs, inputs], or [experts, outputs, inputs] if they are fused
    shard: range  # of the first axis
    read_rows: Callable[[list[str], tuple[int, ...], range], Tensor]
    dtype_of: Callable[[str], torch.dtype | None]

    @property
    def module(self) -> str:
        return self.names[0].removesuffix(".weight")

    @property
    def is_fused(self) -> bool:
        return len(self.shape) > 2

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def own_outputs(self) -> range:
        return range(self.outputs) if self.is_fused else self.shard

    def dtype(self, tensor: str) -> torch.dtype | None:
        """None if it is not stored."""
        return self.dtype_of(_full_name(self.names[0], tensor))

    def rows(self, tensor: str, width: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        """The shard of a tensor that has a row for each output."""
        return self._read(tensor, (*self.shape[:-1], width), self.shard, dtypes)

    def shared_rows(
        self, tensor: str, width: int, sharing: int, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor:
        """As `rows`, for a tensor in which that many consecutive outputs share a row."""
        shape = *self.shape[:-2], -(-self.outputs // sharing), width
        stored = self._read(tensor, shape, self.shard if self.is_fused else range(shape[0]), dtypes)
        own = self.own_outputs
        rows = stored.new_empty(*stored.shape[:-2], len(own), width)
        return filled(rows, lambda: stored[..., torch.arange(own.start, own.stop) // sharing, :])

    def whole(
        self, tensor: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor:
        return self._read(tensor, shape, range(shape[0]), dtypes)

    def _read(
        self, tensor: str, shape: tuple[int, ...], rows: range, dtypes: tuple[torch.dtype, ...]
    ) -> Tensor:
        names = [_full_name(name, tensor) for name in self.names]
        stored = self.read_rows(names, shape, rows)
        check_dtype(names[0], stored, dtypes)
        return stored


def check_dtype(name: str, stored: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if stored.dtype not in dtypes:
        raise StartupError(
            f"{name} has the type {str(stored.dtype).removeprefix('torch.')}, which does not suit "
            "the weight format that the checkpoint declares"
        )


def filled(out: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Skips the arithmetic for meta tensors, on which it would import torch's whole compiler."""
    return out if out.is_meta else out.copy_(compute())


def _full_name(matrix: str, tensor: str) -> str:
    if matrix.endswith(".weight"):
        return matrix.removesuffix("weight") + tensor
    return matrix + tensor.removeprefix("weight")  # transformers' fused experts have no suffix
