"""What a layer is built with: it reads the layer's weights and records the layer's cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from baton_core.errors import StartupError
from baton_engine.cache.description import Buffer, Portion
from baton_engine.distributed.topology import Topology
from baton_engine.weights.sources import SCALES, Checkpoint, Source
from baton_kernels import Matrix, Ops, fp8


@dataclass(frozen=True)
class Weight:
    """Rows of a checkpoint's matrix. FP8 scales are kept per row, so rows can be cut anywhere."""

    values: Tensor  # [..., rows, columns]
    scales: Tensor | None = None  # [..., rows, ⌈columns/128⌉]

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Weight":
        """Rearrange any axis but the last."""
        scales = None if self.scales is None else rearrange(self.scales)
        return Weight(rearrange(self.values), scales)

    def transposed(self, dtype: torch.dtype) -> "Weight":
        """FP8 scales run along rows and do not survive this, so FP8 is widened to `dtype`."""
        if self.scales is None:
            return Weight(self.values.mT)
        widened = self.values.new_empty(self.values.shape, dtype=dtype)
        return Weight(_filled(widened, lambda: fp8.dequantise(self.values, self.scales)).mT)


@dataclass
class Inventory:
    """What the layers built so far keep on this rank."""

    weight_bytes: int = 0
    cache: Portion = field(default_factory=dict)
    tensors: set[str] = field(default_factory=set)  # by their stored names
    copies: set[str] = field(default_factory=set)  # tensors that may only repeat one of those


@dataclass(frozen=True)
class Loader:
    """A place in a checkpoint's tree of names. `load / "mlp"` is the place one level down."""

    source: Source
    ops: Ops
    topology: Topology
    inventory: Inventory = field(default_factory=Inventory)
    on_read: Callable[[str], object] = lambda name: None
    on_load: Callable[[int], object] = lambda nbytes: None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        """Whether a checkpoint stores it. Other sources have only the published names."""
        return isinstance(self.source, Checkpoint) and self.prefix + name in self.source.files

    def vector(self, name: str, size: int) -> Tensor:
        """Norm weights and biases stay float32: bf16 would merge a router's close biases."""
        stored = self._read([self.prefix + name], (size,), range(size))[0]
        vector = stored.to("meta" if stored.is_meta else self.ops.device, torch.float32, copy=True)
        self._count(vector.nbytes)
        return vector

    def weight(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Weight:
        return self.stack([name], shape, rows).map(lambda stack: stack[0])

    def stack(self, names: list[str], shape: tuple[int, ...], rows: range | None = None) -> Weight:
        # transformers stores a tensor of all the experts without the usual suffix.
        names = [self.prefix + (name if name in self else f"{name}.weight") for name in names]
        rows = range(shape[0]) if rows is None else rows
        values = self._read(names, shape, rows)
        if values.dtype != fp8.DTYPE:
            return Weight(values)
        grid = tuple(map(fp8.blocks, shape))
        blocks = self._read([name + SCALES for name in names], grid, range(grid[0])).float()
        scales = blocks.new_empty(*values.shape[:2], grid[1])
        block_of_row = torch.arange(rows.start, rows.stop) // fp8.BLOCK
        return Weight(values, _filled(scales, lambda: blocks[:, block_of_row]))

    def tied(self, first: str, second: str) -> tuple[str, str]:
        """The names to pass to `weight` for two matrices that the config says are one."""
        stored = f"{self.prefix}{first}.weight", f"{self.prefix}{second}.weight"
        own_names = dict(zip(stored, (first, second), strict=True))
        read_first, read_second = self.source.tied(*stored)
        self.inventory.copies.update(stored)
        return own_names[read_first], own_names[read_second]

    def pack(self, *weights: Weight) -> Matrix:
        """One matrix, from the rows of each weight in turn."""
        values, scales = weights[0].values, weights[0].scales
        if len(weights) > 1:
            if len({weight.values.dtype for weight in weights}) > 1:
                raise StartupError(f"the projections of {self.prefix[:-1]} differ in type")
            values = _joined([weight.values for weight in weights])
            if scales is not None:
                scales = _joined([w.scales for w in weights if w.scales is not None])
        matrix = self.ops.pack(values, scales)
        self._count(matrix.nbytes)
        return matrix

    def buffer(self, name: str, heads: int, width: int, dtype: torch.dtype) -> Buffer:
        """Declare a cache buffer. Allocation and the hand-off learn of it from this call alone."""
        buffer = Buffer(self.prefix + name, heads, width, dtype)
        self.inventory.cache[buffer] = self.topology.heads_of(heads)
        return buffer

    def _read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        self.inventory.tensors.update(names)
        for name in names:
            self.on_read(name)
        return self.source.read(names, shape, rows)

    def _count(self, nbytes: int) -> None:
        self.inventory.weight_bytes += nbytes
        self.on_load(nbytes)


def _joined(parts: list[Tensor]) -> Tensor:
    whole = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    return _filled(whole, lambda: torch.cat(parts))


def _filled(out: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Skips the arithmetic for meta tensors, on which it would import torch's whole compiler."""
    return out if out.is_meta else out.copy_(compute())
