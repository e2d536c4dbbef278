"""A rank's part of one link, and the order in which it posts that link's messages.

A kernel that waits for a peer may hold up whatever its GPU launched after it. These rules keep
such waits from forming a cycle, between any number of workers:

- The sender posts first, and announces a chunk only once its kernel is next to run.
- The receiver posts only what was announced. So its kernels never wait for another worker's step.
- A rank has one message of a link in flight, so both ends of a pair see the same order.

Both ends work on copies, so a transfer that is cancelled or cut off can never touch a page that has
since gone to another request.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, TypeVar

import torch

from baton_engine.cache.description import page_bytes
from baton_engine.handoff.chunks import KVChunk
from baton_engine.handoff.communicators import Communicator, CommunicatorSpec, communicator_type
from baton_engine.handoff.inbox import Inbox
from baton_engine.handoff.pairs import PairEnd, ReceivingEnd, SendingEnd

End = TypeVar("End", bound=PairEnd)


class OpenLink(ABC, Generic[End]):
    def __init__(self, spec: CommunicatorSpec, ends: list[End]) -> None:
        self.spec = spec.link
        self.ends = deque(ends)  # they take turns
        self.is_connected = False
        self.failure: str | None = None
        self.communicator: Communicator | None = None
        self.active_at = time.monotonic()
        self._communicator_spec = spec
        self._unconnected = deque(sorted(ends, key=_connection_order))

    @property
    def is_in_flight(self) -> bool:
        return self.communicator is not None and self.communicator.is_in_flight

    @property
    def owes_announcement(self) -> bool:
        """If so, the step thread has to poll again before it does anything that could block."""
        return False

    def poll(self, *, may_post: bool) -> None:
        """Without `may_post` no chunk starts. Connecting goes on, since the peer may be waiting."""
        self.failure = self.failure or next((end.failure for end in self.ends if end.failure), None)
        if self.failure:
            return
        try:
            self.is_connected = self.is_connected or self._connect()
            if self.is_connected:
                self._advance(may_post=may_post)
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
        if self.is_in_flight:
            self.active_at = time.monotonic()

    def close(self) -> None:
        """The caller still has to abort the communicator."""
        for end in self.ends:
            end.close()

    @abstractmethod
    def _advance(self, *, may_post: bool) -> None:
        """Take note of the message that has ended, if any, and post the next."""

    def _connect(self) -> bool:
        """NCCL connects two ranks at their first message, so each pair exchanges one byte."""
        if not all(end.is_connected for end in self.ends):
            return False
        if not self.spec.is_direct:
            return True
        spec = self._communicator_spec
        self.communicator = self.communicator or communicator_type(spec.device)(spec)
        if not self.communicator.is_idle():
            return False
        if not self._unconnected:
            return True
        self.communicator.post(self._unconnected.popleft(), self._first_message())
        return False

    @abstractmethod
    def _first_message(self) -> torch.Tensor: ...


class SendingLink(OpenLink[SendingEnd]):
    def __init__(self, spec: CommunicatorSpec, ends: list[SendingEnd]) -> None:
        super().__init__(spec, ends)
        self._inflight: KVChunk | None = None
        self._unannounced: SendingEnd | None = None

    @property
    def owes_announcement(self) -> bool:
        return self._unannounced is not None and not self.failure

    def _advance(self, *, may_post: bool) -> None:
        communicator = self.communicator
        if communicator is None:
            while end := self._next_end():
                end.announce(end.waiting.popleft())
            return
        # Even a send that has ended is announced first: NCCL buffers a small one.
        if communicator.is_idle() and not self._unannounced:
            self._inflight = None
            if may_post and (end := self._next_end()):
                self._inflight = end.waiting.popleft()
                self._unannounced = end
                communicator.post(end, self._inflight.data)
        if self._inflight and self._unannounced and communicator.has_started():
            self._unannounced.announce(self._inflight)
            self._unannounced = None

    def _next_end(self) -> SendingEnd | None:
        """One whose next chunk is filled, so that no kernel waits for this rank's own step."""
        for _ in range(len(self.ends)):
            end = self.ends[0]
            self.ends.rotate(-1)
            if end.waiting and ((filled := end.waiting[0].filled) is None or filled.is_reached):
                return end
        return None

    def _first_message(self) -> torch.Tensor:
        return torch.empty(1, dtype=torch.uint8, device=self._communicator_spec.device)


class ReceivingLink(OpenLink[ReceivingEnd]):
    def __init__(self, spec: CommunicatorSpec, ends: list[ReceivingEnd], inbox: Inbox) -> None:
        super().__init__(spec, ends)
        self._inbox = inbox
        self._inflight: KVChunk | None = None

    def _advance(self, *, may_post: bool) -> None:
        communicator = self.communicator
        if communicator is None or not communicator.is_idle():
            return
        if self._inflight:
            self._inbox.put(self._inflight)
            self._inflight = None
        end = next((end for end in self.ends if end.announced), None)
        if end is None or not may_post:
            return
        header = end.announced[0]
        shard = header.part_of(end.spec.shards[header.group])
        data = self._inbox.allocate(header.pages * page_bytes(shard, end.spec.page_size))
        if data is not None:
            self._inflight = KVChunk(end.announced.popleft(), shard, data)
            self.ends.rotate(-1)
            communicator.post(end, data)

    def _first_message(self) -> torch.Tensor:
        return self._inbox.empty(1)


def _connection_order(end: PairEnd) -> tuple[int, int]:
    """One order for all ranks. In each round, a rank has at most one pair."""
    spec = end.spec
    rounds = max(spec.link.sender.ranks, spec.link.receiver.ranks)
    return (spec.source + spec.target) % rounds, spec.source
