"""Reads rows from the weight files straight into their place in a stack, on several threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from baton_core.errors import StartupError

DEFAULT_THREADS = 8
_PIECE_BYTES = 8 << 20  # long enough for a disk to stream, and short enough to share out


@dataclass(frozen=True)
class Extent:
    """Consecutive bytes of a file."""

    path: Path
    stat: os.stat_result  # from when its header was checked
    start: int
    size: int

    def part(self, start: int, size: int) -> "Extent":
        return Extent(self.path, self.stat, self.start + start, min(size, self.size - start))

    def read(self) -> bytearray:
        content = bytearray(self.size)
        self.read_into(memoryview(content))
        return content

    def read_into(self, out: memoryview) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                is_same = os.path.samestat(os.fstat(file.fileno()), self.stat)
                is_intact = is_same and file.readinto(out) == self.size
        except OSError as error:
            raise StartupError(f"cannot read the weight file {self.path}: {error}") from None
        if not is_intact:
            raise StartupError(f"the weight file {self.path} changed while it was loading")


@dataclass(frozen=True)
class Reader:
    threads: int = DEFAULT_THREADS
    pins: bool = False  # a GPU copies from pinned memory directly, and from any other in two steps

    def read(self, extents: list[Extent], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor that holds the extents' bytes, one after another."""
        out = torch.empty(shape, dtype=dtype, pin_memory=self.pins)
        unfilled = out.view(-1).view(torch.uint8).numpy().data
        pieces = []
        targets = []
        for extent in extents:
            for start in range(0, extent.size, _PIECE_BYTES):
                piece = extent.part(start, _PIECE_BYTES)
                pieces.append(piece)
                targets.append(unfilled[: piece.size])
                unfilled = unfilled[piece.size :]
        threads = min(self.threads, out.nbytes // _PIECE_BYTES + 1)
        with ThreadPoolExecutor(threads, "weights") as pool:
            run = pool.map if threads > 1 else map
            list(run(Extent.read_into, pieces, targets))
        return out
