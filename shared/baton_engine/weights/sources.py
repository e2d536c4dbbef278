"""Where tensors come from: a folder of safetensors, or just the shapes that a config implies."""

import copy
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Protocol, Self

import torch
from torch import Tensor

from baton_core.errors import StartupError
from baton_engine.weights.digest import Digest, Hashes
from baton_engine.weights.files import WeightFiles
from baton_engine.weights.reading import Reader
from baton_engine.weights.schemes import Scheme
from baton_kernels import fp8

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": fp8.DTYPE,
    "F8_E8M0": torch.uint8,  # the kernels take these exponents as bytes
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Source(Protocol):
    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        """Those rows of each named tensor, stacked. Each must have the given shape."""

    def dtype(self, name: str) -> torch.dtype | None:
        """None if there is no such tensor, or none of a type that can be read."""

    def tied(self, first: str, second: str) -> tuple[str, str]:
        """The names under which to read two tensors that the config says are one."""


class Checkpoint:
    """A folder's weights, checked against what the model expects of them."""

    def __init__(self, folder: Path, reader: Reader | None = None) -> None:
        self._reader = reader or Reader()
        self.files = WeightFiles(folder)
        self.hashes = Hashes(self.files, self._reader.threads)
        self.warnings: list[str] = []
        self._shapes_only = False

    def outline(self) -> Self:
        """The same checkpoint as meta tensors, to find any fault before the long load."""
        outline = copy.copy(self)
        outline._shapes_only = True
        return outline

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        dtypes = {self._check(name, shape) for name in names}
        if len(dtypes) > 1:
            raise StartupError(f"{names[0]} and the same weight of other experts differ in type")
        dtype = dtypes.pop()
        if self._shapes_only:
            return _meta(names, shape, rows, dtype)
        if len(names) == 1 and not self._reader.pins:  # a CPU packs it from the file's own pages
            whole = self.files.stored_bytes(names[0]).view(dtype).view(1, *shape)
            return whole[:, rows.start : rows.stop]
        row_bytes = prod(shape[1:]) * dtype.itemsize
        start = rows.start * row_bytes
        extents = [self.files.extent(name).part(start, len(rows) * row_bytes) for name in names]
        return self._reader.read(extents, (len(names), len(rows), *shape[1:]), dtype)

    def dtype(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self.files.slice(name).get_dtype()) if name in self.files else None

    def tied(self, first: str, second: str) -> tuple[str, str]:
        """As in transformers: either may stand for both, and two that differ are both used."""
        if second not in self.files:
            return first, first
        if first not in self.files:
            return second, second
        are_equal = self.hashes.of(first) == self.hashes.of(second)
        return (first, first) if are_equal else (first, second)

    def digest(self) -> Digest:
        return self.hashes.digest()

    def _check(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        if name not in self.files:
            raise StartupError(f"the weights in {self.files.folder} lack {name}")
        stored = self.files.slice(name)
        if _squeezed(stored.get_shape()) != _squeezed(shape):
            raise StartupError(
                f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}"
            )
        if stored.get_dtype() not in _DTYPES:
            raise StartupError(f"{name} has the unsupported type {stored.get_dtype()}")
        return _DTYPES[stored.get_dtype()]


class PublishedLayout:
    """Meta tensors of the types that a model is published in, for when only config.json is here."""

    def __init__(self, dtype: torch.dtype, scheme: Scheme, unquantised: tuple[str, ...]) -> None:
        """`unquantised` stands in for the list of skipped modules, if the scheme may lack one."""
        self._dtype = dtype
        self._scheme = scheme
        self._unquantised = () if scheme.lists_every_skip else unquantised
        self.shapes: dict[str, tuple[int, ...]] = {}  # of every tensor asked for

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        self.shapes.update(dict.fromkeys(names, shape))
        dtype = torch.float32 if len(shape) == 1 else self.dtype(names[0])
        return _meta(names, shape, rows, dtype)

    def dtype(self, name: str) -> torch.dtype:
        module, _, tensor = name.rpartition(".")
        if module.endswith(self._unquantised):
            return self._dtype
        return self._scheme.format_of(module).published_dtypes.get(tensor, self._dtype)

    def tied(self, first: str, second: str) -> tuple[str, str]:
        return first, first


def _squeezed(shape: Sequence[int]) -> list[int]:
    """Exporters disagree on whether one scale has the shape [], [1] or [1, 1]."""
    return [size for size in shape if size != 1]


def _meta(names: list[str], shape: tuple[int, ...], rows: range, dtype: torch.dtype) -> Tensor:
    return torch.empty(len(names), len(rows), *shape[1:], dtype=dtype, device="meta")
