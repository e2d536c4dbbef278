"""The connection from one prefill rank to one decode rank: a two-rank group, and a thread for it.

Parcels travel in order, each a header and then its bytes. Both ends work on copies, so a transfer
that is cancelled or cut off can never touch a page that has since gone to another request.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue

import torch
from torch import Tensor

from baton_engine.cache.description import Portion
from baton_engine.fabric import FOREVER, ProcessGroup, join_store

_SENDER, _RECEIVER = 0, 1
# gloo does not notice a peer that dies in the middle of a message, so each gets a deadline.
_PARCEL_DEADLINE = timedelta(seconds=30)


@dataclass(frozen=True, slots=True)
class Parcel:
    transfer: int
    offset: int  # in pages, from the start of the transfer
    pages: int
    portion: Portion
    data: Tensor


@dataclass(frozen=True, slots=True)
class PairSpec:
    name: str  # the same at both ends, and never used again
    rendezvous: str
    host: str  # where this end listens
    patience: timedelta  # for the other end, whose rank may be in the middle of a step
    portion: Portion
    page_bytes: int


class _End(ABC):
    def __init__(self, spec: PairSpec, side: int) -> None:
        self.spec = spec
        self.failure: str | None = None
        threading.Thread(target=self._run, args=(side,), name=spec.name, daemon=True).start()

    def _run(self, side: int) -> None:
        """Dropping the group closes its socket, which is how the other end learns of it."""
        spec = self.spec
        try:
            store = join_store(spec.rendezvous, spec.patience)
            self._work(ProcessGroup(store, spec.name, side, 2, spec.host))
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]

    @abstractmethod
    def _work(self, group: ProcessGroup) -> None: ...


class SendingEnd(_End):
    def __init__(self, spec: PairSpec) -> None:
        self._queue: SimpleQueue[Parcel | None] = SimpleQueue()
        super().__init__(spec, _SENDER)

    def send(self, parcel: Parcel) -> None:
        self._queue.put(parcel)

    def close(self) -> None:
        self._queue.put(None)

    def _work(self, group: ProcessGroup) -> None:
        while parcel := self._queue.get():
            header = torch.tensor([parcel.transfer, parcel.offset, parcel.pages, len(parcel.data)])
            group.send(header, _RECEIVER, self.spec.patience)
            group.send(parcel.data, _RECEIVER, _PARCEL_DEADLINE)


class ReceivingEnd(_End):
    """Runs until the sender closes or dies."""

    def __init__(self, spec: PairSpec, deliver: Callable[[Parcel], None]) -> None:
        self._deliver = deliver
        super().__init__(spec, _RECEIVER)

    def _work(self, group: ProcessGroup) -> None:
        header = torch.empty(4, dtype=torch.int64)
        while True:
            transfer, offset, pages, size = group.receive(header, _SENDER, FOREVER).tolist()
            if size != pages * self.spec.page_bytes:
                raise RuntimeError(f"{pages} pages were announced as {size} bytes")
            data = group.receive(torch.empty(size, dtype=torch.uint8), _SENDER, _PARCEL_DEADLINE)
            self._deliver(Parcel(transfer, offset, pages, self.spec.portion, data))
