"""The connection from one prefill rank to one decode rank: a two-rank group, and a thread for it.

Parcels travel in order, each a header and then its bytes. Both ends work on copies, so a transfer
that is cancelled or cut off can never touch a page that has since gone to another request.
"""

import hmac
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue

import torch
from torch import Tensor

from baton_engine.cache.description import Portion
from baton_engine.distributed.devices import CPU, Marker
from baton_engine.distributed.process_groups import FOREVER, Interface, ProcessGroup, join_store
from baton_engine.scheduling.plan import LinkSpec

_SENDER, _RECEIVER = 0, 1
# gloo does not notice a peer that dies in the middle of a message, so each gets a deadline.
_PARCEL_DEADLINE = timedelta(seconds=60)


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
    link: LinkSpec
    interface: Interface
    device: torch.device
    patience: timedelta  # for the other end, whose rank may be in the middle of a step
    portion: Portion
    page_bytes: int


class _End(ABC):
    def __init__(self, spec: PairSpec, side: int) -> None:
        self.spec = spec
        self.failure: str | None = None
        self._group: ProcessGroup | None = None
        threading.Thread(target=self._run, args=(side,), name=spec.name, daemon=True).start()

    def close(self) -> None:
        if group := self._group:
            group.abort()

    def _run(self, side: int) -> None:
        spec = self.spec
        try:
            store = join_store(spec.link.rendezvous, spec.patience)
            self._group = group = ProcessGroup(store, spec.name, side, 2, spec.interface)
            if spec.link.key:
                _authenticate(group, spec)
            medium = _choose_medium(group, spec.device)
            with ExitStack() as stack:
                if spec.device.type == "cuda":  # its own stream, so that no step waits for a peer
                    stack.enter_context(torch.cuda.device(spec.device))
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                self._work(group, medium)
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
        finally:
            self.close()
            self._group = None  # closes its socket, which is how the other end learns of it

    @abstractmethod
    def _work(self, group: ProcessGroup, medium: torch.device) -> None: ...


class SendingEnd(_End):
    def __init__(self, spec: PairSpec) -> None:
        self._queue: SimpleQueue[tuple[Parcel, Marker] | None] = SimpleQueue()
        self.queued_bytes = self.sent_bytes = 0  # each is written by one thread
        super().__init__(spec, _SENDER)

    def send(self, parcel: Parcel) -> None:
        self.queued_bytes += len(parcel.data)
        self._queue.put((parcel, Marker(self.spec.device)))

    def close(self) -> None:
        self._queue.put(None)
        super().close()

    def _work(self, group: ProcessGroup, medium: torch.device) -> None:
        while queued := self._queue.get():
            parcel, filled = queued
            filled.wait()  # before the header, so that no NCCL kernel spins on a step
            header = torch.tensor([parcel.transfer, parcel.offset, parcel.pages, len(parcel.data)])
            group.send(header, _RECEIVER, self.spec.patience)
            group.send(parcel.data.to(medium), _RECEIVER, _PARCEL_DEADLINE)
            self.sent_bytes += len(parcel.data)
            del parcel, queued  # or they would be held until the next parcel comes


class ReceivingEnd(_End):
    """Runs until the sender closes or dies."""

    def __init__(self, spec: PairSpec, deliver: Callable[[Parcel], None]) -> None:
        self._deliver = deliver
        super().__init__(spec, _RECEIVER)

    def _work(self, group: ProcessGroup, medium: torch.device) -> None:
        spec, header = self.spec, torch.empty(4, dtype=torch.int64)
        while True:
            transfer, offset, pages, size = group.receive(header, _SENDER, FOREVER).tolist()
            if size != pages * spec.page_bytes:
                raise RuntimeError(f"{pages} pages were announced as {size} bytes")
            data = torch.empty(size, dtype=torch.uint8, device=medium)
            data = group.receive(data, _SENDER, _PARCEL_DEADLINE).to(spec.device)
            if data.is_cuda:  # or this thread could reuse the memory before a step has read it
                data.record_stream(torch.cuda.default_stream(spec.device))
            self._deliver(Parcel(transfer, offset, pages, spec.portion, data))
            del data  # or it would be held until the next parcel comes


def _authenticate(group: ProcessGroup, spec: PairSpec) -> None:
    """Anyone may reach the rendezvous, so no page moves until each end has shown the key."""
    proofs = [hmac.digest(spec.link.key, f"{spec.name}/{i}".encode(), "sha256") for i in range(2)]
    shown = group.all_gather(torch.tensor(list(proofs[group.rank]), dtype=torch.uint8))
    if not hmac.compare_digest(shown.numpy().tobytes(), b"".join(proofs)):
        raise RuntimeError("the other end does not know the mesh secret")


def _choose_medium(group: ProcessGroup, device: torch.device) -> torch.device:
    """NCCL joins two different GPUs. Any other pair of ranks goes through host memory."""
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    first, second = group.exchange([own.encode()] * 2)
    if not first or not second or first == second:
        return CPU
    group.add_nccl(abortable=True)
    return device
