"""The chunks that a decode rank has received, until they are written to its KV cache."""

import threading
from collections import deque

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from baton_engine.distributed.devices import Marker, SideStream
from baton_engine.handoff.chunks import KVChunk


class Inbox:
    """While it is full, the senders wait. The host route's threads also put chunks here."""

    def __init__(self, capacity_bytes: int, device: torch.device) -> None:
        self.received_bytes = 0  # since the start
        self._capacity_bytes = capacity_bytes
        self._device = device
        # Memory from the step's stream may still be in use by kernels that are queued there.
        self._stream = SideStream(device)
        self._chunks: list[KVChunk] = []
        self._being_written: deque[tuple[Marker, list[KVChunk]]] = deque()
        # A buffer counts for as long as it lives, so one that a broken link drops is not lost.
        self._buffers = WeakTensorKeyDictionary()
        self._changed = threading.Condition()

    @property
    def held_bytes(self) -> int:
        with self._changed:
            return sum(self._buffers.values())

    def empty(self, size: int) -> Tensor:
        """Device memory that any stream may write at once."""
        with self._stream.current():
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def allocate(self, size: int) -> Tensor | None:
        """A buffer to receive into, if there is room. An empty inbox takes a chunk of any size."""
        with self._changed:
            held = self.held_bytes
            if held and held + size > self._capacity_bytes:
                return None
            data = self.empty(size)
            self._buffers[data] = size
            return data

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.held_bytes < self._capacity_bytes)

    def put(self, chunk: KVChunk) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self._buffers[chunk.data] = len(chunk.data)
            self.received_bytes += len(chunk.data)

    def take(self, last_transfer: int) -> list[KVChunk]:
        """The chunks of transfers up to that one. A later transfer's may precede its plan."""
        with self._changed:
            taken = [each for each in self._chunks if each.header.transfer <= last_transfer]
            self._chunks = [each for each in self._chunks if each.header.transfer > last_transfer]
        return taken

    def release(self, chunks: list[KVChunk]) -> None:
        """Keep these until the kernels launched so far have read them, and free earlier ones."""
        if chunks:
            self._being_written.append((Marker(self._device), chunks))
        with self._changed:
            while self._being_written and self._being_written[0][0].is_reached:
                _, written = self._being_written.popleft()
                for chunk in written:
                    del self._buffers[chunk.data]
            self._changed.notify_all()
