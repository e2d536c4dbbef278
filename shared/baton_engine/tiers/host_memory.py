"""The memory of a host tier, which the ranks on a node map together."""

import mmap
import os
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from baton_core.errors import StartupError
from baton_engine.distributed.topology import Group
from baton_engine.tiers.layout import PageShape

Slots = NDArray[np.uint8]  # [slots, held heads, section bytes]


def map_slots(
    shapes: list[PageShape], counts: list[int], sharers: range, world: Group
) -> list[Slots]:
    """For each cache group. Every rank calls it. A slot costs no memory until it is written."""
    sizes = [count * shape.held_bytes for shape, count in zip(shapes, counts, strict=True)]
    try:
        memory = np.frombuffer(_map(sum(sizes), sharers, world), np.uint8)
    except (AttributeError, OSError) as error:  # only Linux has files in memory
        raise StartupError(f"the host tier cannot have {sum(sizes):,} bytes: {error}") from None
    parts = np.split(memory, np.cumsum(sizes)[:-1])
    return [
        part.reshape(-1, len(shape.held), shape.section_bytes)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _map(size: int, sharers: range, world: Group) -> mmap.mmap:
    """The file has no name in any folder, so it vanishes with the last rank, however that ends."""
    with ExitStack() as stack:
        path = ""
        if len(sharers) > 1 and world.rank == sharers.start:
            descriptor = os.memfd_create("baton-host-tier")
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        if world.size > 1:
            path = world.exchange([path.encode()] * world.size)[sharers.start].decode()
        memory = _map_file(path, size) if path else _map_private(size)
        if world.size > 1:
            world.exchange([b""] * world.size)  # the path lasts until all have opened it
        return memory


def _map_file(path: str, size: int) -> mmap.mmap:
    with Path(path).open("r+b") as file:
        return mmap.mmap(file.fileno(), size)


def _map_private(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # huge pages only make the first write faster
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
