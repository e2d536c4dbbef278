"""What carries a direct link's bytes between devices: NCCL on GPUs, and gloo on CPUs.

A rank has one communicator for each link, with at most one operation in flight. Only the step
thread calls it, and no call waits for a peer.
"""

import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
from torch import Tensor

from baton_engine.distributed import nccl
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.devices import Marker, SideStream
from baton_engine.distributed.process_groups import PeerLostError, ProcessGroup
from baton_engine.handoff.pairs import CHUNK_DEADLINE, RECEIVER, SENDER, PairEnd
from baton_engine.handoff.rendezvous import reach_store, read_key, wait_until
from baton_engine.handoff.threads import in_thread
from baton_engine.scheduling.plan import LinkSpec


@dataclass(frozen=True, slots=True)
class CommunicatorSpec:
    link: LinkSpec
    rank: int  # the sending worker's ranks come first, and then the receiving worker's
    device: torch.device
    thread: DeviceThread
    patience: timedelta


class Communicator(ABC):
    """Its methods raise `RuntimeError` once it has failed, and then it can only be aborted."""

    def __init__(self, spec: CommunicatorSpec) -> None:
        spec.thread.check()
        self.spec = spec
        self._data: Tensor | None = None  # held, so that its memory is not used for anything else
        self._deadline = time.monotonic() + spec.patience.total_seconds()
        self._used_ends: set[PairEnd] = set()

    @property
    def is_in_flight(self) -> bool:
        """As of the last poll."""
        return self._data is not None

    def post(self, end: PairEnd, data: Tensor) -> None:
        """Send flat bytes to the pair's other end, or receive them. It must be idle."""
        self.spec.thread.check()
        # The first message of a pair connects it, which waits for the peer's earlier pairs.
        connects = end not in self._used_ends
        self._used_ends.add(end)
        # A step that is queued behind the message must outlive its deadline.
        limit = self.spec.patience if connects else min(CHUNK_DEADLINE, self.spec.patience / 2)
        self._deadline = time.monotonic() + limit.total_seconds()
        self._data = data
        self._post(end, data, limit, connects=connects)

    def has_started(self) -> bool:
        """Whether the operation in flight waits for nothing but its peer."""
        self.spec.thread.check()
        return self._has_started()

    def is_idle(self) -> bool:
        """Whether it has connected, and its last operation has ended well."""
        self.spec.thread.check()
        if self._is_idle():
            self._data = None
            return True
        if time.monotonic() > self._deadline:
            raise PeerLostError("the other end stopped answering")
        return False

    @classmethod
    def abort(cls, communicators: list[Self]) -> None:
        for communicator in communicators:
            communicator.spec.thread.check()
        cls._abort(communicators)

    @abstractmethod
    def _post(self, end: PairEnd, data: Tensor, limit: timedelta, *, connects: bool) -> None: ...

    @abstractmethod
    def _has_started(self) -> bool: ...

    @abstractmethod
    def _is_idle(self) -> bool: ...

    @classmethod
    @abstractmethod
    def _abort(cls, communicators: list[Self]) -> None: ...


class GlooCommunicator(Communicator):
    """Uses the pairs' own groups. gloo cannot be polled, so a thread waits for each message."""

    def __init__(self, spec: CommunicatorSpec) -> None:
        super().__init__(spec)
        self._inflight: tuple[ProcessGroup, Future[None]] | None = None

    def _post(self, end: PairEnd, data: Tensor, limit: timedelta, *, connects: bool) -> None:
        if (group := end.group) is None:
            raise PeerLostError(end.failure or "the link was closed")
        if end.side == SENDER:
            wait = group.start_send(data, RECEIVER, limit)
        else:
            wait = group.start_receive(data, SENDER, limit)
        outcome = in_thread(end.spec.name, wait)
        outcome.add_done_callback(lambda _: end.spec.wake())
        self._inflight = group, outcome

    def _has_started(self) -> bool:
        return True

    def _is_idle(self) -> bool:
        if self._inflight:
            _, outcome = self._inflight
            if not outcome.done():
                return False
            outcome.result()
            self._inflight = None
        return True

    @classmethod
    def _abort(cls, communicators: list[Self]) -> None:
        for communicator in communicators:
            if communicator._inflight:
                group, _ = communicator._inflight
                group.disconnect()


class NcclCommunicator(Communicator):
    """Joins all ranks of both workers, and has a stream to itself."""

    def __init__(self, spec: CommunicatorSpec) -> None:
        super().__init__(spec)
        self._handle = nccl.Handle()
        self._stream = SideStream(spec.device)
        self._started: Marker | None = None
        self._finished: Marker | None = None
        self._is_closed = threading.Event()
        own_id = nccl.new_unique_id() if spec.rank == 0 else None
        self._unique_id = in_thread(f"{spec.link.id}/nccl", lambda: self._share_id(own_id))

    def _share_id(self, own_id: bytes | None) -> bytes:
        link = self.spec.link
        key = f"{link.id}/nccl id"
        store = reach_store(link.rendezvous, self.spec.patience)
        if own_id:
            store.set(key, own_id.hex())
        wait_until(lambda: store.check([key]), self._is_closed)
        return bytes.fromhex(read_key(store, key).decode())

    def _post(self, end: PairEnd, data: Tensor, limit: timedelta, *, connects: bool) -> None:
        self._started = self._stream.mark()
        self._finished = None
        if end.side == SENDER:
            peer = self.spec.link.sender.ranks + end.spec.target
            self._handle.send(data, peer, self._stream.pointer)
        else:
            self._handle.receive(data, end.spec.source, self._stream.pointer)
        # NCCL launches the kernel from a thread of its own. No other call may overtake that.
        while not connects and self._handle.is_in_progress():
            if time.monotonic() > self._deadline:
                raise PeerLostError("NCCL did not launch a transfer")

    def _has_started(self) -> bool:
        return self._started is not None and self._started.is_reached

    def _is_idle(self) -> bool:
        if not self._handle.pointer:
            if not self._unique_id.done():
                return False
            link = self.spec.link
            size = link.sender.ranks + link.receiver.ranks
            self._handle.connect(self._unique_id.result(), self.spec.rank, size)
        if self._handle.is_in_progress():
            return False
        self._finished = self._finished or self._stream.mark()  # only now is it behind the kernel
        # A kernel may also end because of an error, so the state is read again after it.
        return self._finished.is_reached and not self._handle.is_in_progress()

    @classmethod
    def _abort(cls, communicators: list[Self]) -> None:
        nccl.abort([communicator._handle for communicator in communicators])
        for communicator in communicators:
            communicator._is_closed.set()
            if communicator._data is not None:  # its kernel may take a moment to end
                communicator._stream.keep(communicator._data)


def communicator_type(device: torch.device) -> type[Communicator]:
    return NcclCommunicator if device.type == "cuda" else GlooCommunicator
