"""What a layer is built with: it reads the layer's weights and records its KV buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from baton_core.errors import StartupError
from baton_engine.cache.description import Buffer, KVShard
from baton_engine.cache.groups import FULL, CacheGroup
from baton_engine.distributed.topology import Topology
from baton_engine.weights.formats import Weight
from baton_engine.weights.formats.stored import StoredMatrices, check_dtype, filled
from baton_engine.weights.schemes import NO_SCHEME, Scheme
from baton_engine.weights.sources import Checkpoint, Source
from baton_kernels import Matrix, Ops


@dataclass
class Inventory:
    """What the layers built so far keep on this rank."""

    weight_bytes: int = 0
    cache: KVShard = field(default_factory=dict)
    tensors: set[str] = field(default_factory=set)  # by their stored names
    copies: set[str] = field(default_factory=set)  # tensors that may only repeat one of those
    expert_counts: dict[int, Tensor] = field(default_factory=dict)  # by layer, for its own slots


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
    scheme: Scheme = NO_SCHEME

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        """Whether a checkpoint stores it. Other sources have only the published names."""
        return isinstance(self.source, Checkpoint) and self.prefix + name in self.source.files

    def vector(self, name: str, size: int) -> Tensor:
        """Norm weights and biases stay float32: bf16 would merge a router's close biases."""
        return self.floats(name, (size,))

    def floats(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Tensor:
        """A small tensor that no `Matrix` holds, as float32."""
        stored = self._read([self.prefix + name], shape, rows or range(shape[0]))[0]
        check_dtype(self.prefix + name, stored)
        return self._keep(stored, torch.float32)

    def indices(self, name: str, shape: tuple[int, ...], limit: int) -> Tensor:
        """Integers below `limit`, as int32. A kernel would follow any other out of its memory."""
        stored = self._read([self.prefix + name], shape, range(shape[0]))[0]
        if name in self:
            check_dtype(self.prefix + name, stored, (torch.int32, torch.int64))
        if not stored.is_meta and ((stored < 0) | (stored >= limit)).any():
            raise StartupError(f"{self.prefix}{name} must hold numbers from 0 to {limit - 1}")
        return self._keep(stored, torch.int32)

    def weight(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Weight:
        return self.stack([name], shape, rows).map(lambda stack: stack[0])

    def selected_rows(self, name: str, shape: tuple[int, ...], rows: Sequence[int]) -> Weight:
        """Any rows, in any order. Consecutive ones are read together."""
        runs = [list(run) for _, run in groupby(enumerate(rows), lambda each: each[1] - each[0])]
        return _concatenate([self.weight(name, shape, range(r[0][1], r[-1][1] + 1)) for r in runs])

    def stack(self, names: list[str], shape: tuple[int, ...], rows: range | None = None) -> Weight:
        # transformers stores a tensor of all the experts without the usual suffix.
        names = [self.prefix + (name if name in self else f"{name}.weight") for name in names]
        rows = range(shape[0]) if rows is None else rows
        stored = StoredMatrices(names, shape, rows, self._read, self.source.dtype)
        return self.scheme.stored_format(stored).read(stored)

    def tied(self, first: str, second: str) -> tuple[str, str]:
        """The names to pass to `weight` for two matrices that the config says are one."""
        stored = f"{self.prefix}{first}.weight", f"{self.prefix}{second}.weight"
        own_names = dict(zip(stored, (first, second), strict=True))
        read_first, read_second = self.source.tied(*stored)
        self.inventory.copies.update(stored)
        return own_names[read_first], own_names[read_second]

    def pack(self, *weights: Weight) -> Matrix:
        """One matrix, from the rows of each weight in turn."""
        if len({weight.kind for weight in weights}) > 1:
            raise StartupError(f"the matrices of {self.prefix[:-1]} differ in their format")
        weight = _concatenate(weights)
        matrix = weight.encoding.pack(weight, self.ops)
        self._count(matrix.nbytes)
        return matrix

    def buffer(
        self, kind: str, heads: int, width: int, dtype: torch.dtype, group: CacheGroup = FULL
    ) -> Buffer:
        """Declare a KV buffer. Allocation and the hand-off learn of it from this call alone."""
        buffer = Buffer(self.prefix, kind, heads, width, dtype, group)
        self.inventory.cache[buffer] = self.topology.heads_of(heads)
        return buffer

    def counter(self, layer: int, slots: int, own: range) -> Tensor:
        """A count of tokens for each of a layer's expert slots. Those of `own` are reported."""
        counts = torch.zeros(slots, dtype=torch.int64, device=self.ops.device)
        self.inventory.expert_counts[layer] = counts[own.start : own.stop]
        return counts

    def _read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        self.inventory.tensors.update(names)
        for name in names:
            self.on_read(name)
        return self.source.read(names, shape, rows)

    def _keep(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        kept = stored.to("meta" if stored.is_meta else self.ops.device, dtype, copy=True)
        self._count(kept.nbytes)
        return kept

    def _count(self, nbytes: int) -> None:
        self.inventory.weight_bytes += nbytes
        self.on_load(nbytes)


def _concatenate(weights: Sequence[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    parts = zip(*(weight.parts for weight in weights), strict=True)
    return Weight(weights[0].encoding, tuple(map(_concatenate_rows, parts)))


def _concatenate_rows(parts: tuple[Tensor, ...]) -> Tensor:
    whole = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    return filled(whole, lambda: torch.cat(parts))
