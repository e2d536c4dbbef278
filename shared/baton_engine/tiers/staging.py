"""Moves a slice of pages between a buffer on the device and slots of the host tier.

On the device a slice lies as `KVCache.read_pages` gives it, buffer by buffer. In the host tier each
page lies in one piece, so that a file is one read. The device does the reordering.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton_engine.distributed.devices import Marker, SideStream
from baton_engine.tiers.host_memory import Slots


@dataclass(frozen=True, slots=True)
class GroupSlots:
    """What one rank has of a cache group in the host tier."""

    slots: Slots  # cut to this rank's heads
    part_bytes: list[int]  # of each buffer's values and scales, in one head of one page

    def nbytes(self, pages: int) -> int:
        return pages * int(self.slots[0].nbytes)

    def parts(self, data: Tensor, pages: int) -> list[Tensor]:
        """Each as [pages, heads, bytes]."""
        heads = self.slots.shape[1]
        pieces = data.split_with_sizes([pages * heads * size for size in self.part_bytes])
        return [piece.view(pages, heads, -1) for piece in pieces]


class Stage:
    """The scratch memory and the stream of one thread that copies."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        # torch hands out the streams of a priority in rotation, and a link's may wait for a peer.
        self._stream = SideStream(device, priority=0)
        self._on_device = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._on_host = self._on_device
        if device.type == "cuda":
            self._on_host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def touch(self) -> None:
        self._on_host.zero_()

    def to_host(self, data: Tensor, is_filled: Marker, group: GroupSlots, slots: list[int]) -> None:
        on_device, on_host = self._views(group, len(slots))
        is_filled.wait()
        with self._stream.current():
            torch.cat(group.parts(data, len(slots)), dim=2, out=on_device)
            on_host.copy_(on_device, non_blocking=True)
        self._stream.mark().wait()
        group.slots[slots] = on_host.numpy()

    def to_device(self, data: Tensor, is_free: Marker, group: GroupSlots, slots: list[int]) -> None:
        on_device, on_host = self._views(group, len(slots))
        for page, slot in zip(on_host.numpy(), slots, strict=True):
            page[...] = group.slots[slot]
        is_free.wait()
        with self._stream.current():
            on_device.copy_(on_host, non_blocking=True)
            parts = group.parts(data, len(slots))
            torch.split_with_sizes_copy(on_device, group.part_bytes, dim=2, out=parts)
        self._stream.mark().wait()

    def _views(self, group: GroupSlots, pages: int) -> tuple[Tensor, Tensor]:
        """On a CPU both are the same memory, so that a copy between them does nothing."""
        shape = pages, *group.slots.shape[1:]
        on_device = self._on_device[: group.nbytes(pages)].view(shape)
        return on_device, self._on_host[: group.nbytes(pages)].view(shape)
