"""The connection from one prefill rank to one decode rank: a two-rank group, and a thread for it.

Chunks travel in order, each a header and then its bytes. Both ends work on copies, so a transfer
that is cancelled or cut off can never touch a page that has since gone to another request.

A header is four int64s: transfer × cache groups + group, offset, pages and bytes.
"""

import hmac
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue

import torch
from torch import Tensor

from baton_core.network import split_address
from baton_engine.cache.description import KVShard, page_bytes
from baton_engine.distributed.devices import CPU, Marker
from baton_engine.distributed.process_groups import (
    FOREVER,
    Interface,
    PeerLostError,
    ProcessGroup,
    Store,
    join_store,
)
from baton_engine.scheduling.plan import LinkSpec

_SENDER = 0
_RECEIVER = 1
_CONNECT_DEADLINE = timedelta(seconds=5)  # for a port that is known to be listening
# gloo does not notice a peer that dies in the middle of a message, so each gets a deadline.
_CHUNK_DEADLINE = timedelta(seconds=60)
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class KVChunk:
    """A copy of one shard of consecutive pages."""

    transfer: int
    group: int
    offset: int  # in pages, from the start of the group's part of the transfer
    pages: int
    shard: KVShard
    data: Tensor


@dataclass(frozen=True, slots=True)
class PairSpec:
    name: str  # the same at both ends, and never used again
    link: LinkSpec
    interface: Interface
    device: torch.device
    patience: timedelta  # for the other end, whose rank may be in the middle of a step
    shards: list[KVShard]  # what the pair carries of each cache group
    page_size: int


class _End(ABC):
    def __init__(self, spec: PairSpec, side: int) -> None:
        self.spec = spec
        self.is_connected = False
        self.failure: str | None = None
        self._side = side
        self._group: ProcessGroup | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name=spec.name, daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        if group := self._group:
            group.abort()

    @abstractmethod
    def transfer_chunks(self, group: ProcessGroup, medium: torch.device) -> None: ...

    def _run(self) -> None:
        spec = self.spec
        try:
            self._group = group = self._connect()
            if spec.link.key:
                _authenticate(group, spec)
            medium = _choose_medium(group, spec.device)
            self.is_connected = True
            with ExitStack() as stack:
                if spec.device.type == "cuda":  # its own stream, so that no step waits for a peer
                    stack.enter_context(torch.cuda.device(spec.device))
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                self.transfer_chunks(group, medium)
        except Exception as error:  # whatever it is, the leader has to hear of it
            self.failure = str(error).partition("\n")[0] or type(error).__name__
        finally:
            self.close()
            self._group = None  # closes its socket, which is how the other end learns of it

    def _connect(self) -> ProcessGroup:
        spec = self.spec
        _check_reachable(spec.link.rendezvous)
        store = join_store(spec.link.rendezvous, spec.patience)
        self._wait_for_other_end(store)
        store.set_timeout(_CONNECT_DEADLINE)
        try:
            group = ProcessGroup(store, spec.name, self._side, 2, spec.interface)
        except PeerLostError as error:
            raise RuntimeError(f"the ranks cannot reach each other's ports: {error}") from None
        store.set_timeout(spec.patience)  # NCCL uses it later
        return group

    def _wait_for_other_end(self, store: Store) -> None:
        """gloo would wait for it too, but could not be stopped, nor tell a firewall from a step.

        Any other key under the prefix will do, because an end of release 0.1.0 writes only gloo's.
        """
        prefix = f"{self.spec.name}/"
        own_key = f"{prefix}end {self._side}"
        store.set(own_key, "here")
        seconds = _FIRST_POLL_SECONDS
        while not any(prefix in key and own_key not in key for key in store.list_keys()):
            if self._is_closed.wait(seconds):
                raise RuntimeError("the link was closed")
            seconds = min(2 * seconds, _LAST_POLL_SECONDS)


class SendingEnd(_End):
    def __init__(self, spec: PairSpec) -> None:
        self._queue: SimpleQueue[tuple[KVChunk, Marker] | None] = SimpleQueue()
        super().__init__(spec, _SENDER)

    def send(self, chunk: KVChunk) -> None:
        self._queue.put((chunk, Marker(self.spec.device)))

    def close(self) -> None:
        self._queue.put(None)
        super().close()

    def transfer_chunks(self, group: ProcessGroup, medium: torch.device) -> None:
        while queued := self._queue.get():
            chunk, filled = queued
            filled.wait()  # before the header, so that no NCCL kernel spins on a step
            number = chunk.transfer * len(self.spec.shards) + chunk.group
            header = torch.tensor([number, chunk.offset, chunk.pages, len(chunk.data)])
            group.send(header, _RECEIVER, self.spec.patience)
            group.send(chunk.data.to(medium), _RECEIVER, _CHUNK_DEADLINE)
            del chunk, queued  # or they would be held until the next chunk comes


class ReceivingEnd(_End):
    """Runs until the sender closes or dies."""

    def __init__(
        self, spec: PairSpec, wait_for_room: Callable[[], None], deliver: Callable[[KVChunk], None]
    ) -> None:
        self._wait_for_room = wait_for_room
        self._deliver = deliver
        super().__init__(spec, _RECEIVER)

    def transfer_chunks(self, group: ProcessGroup, medium: torch.device) -> None:
        while True:
            self._wait_for_room()  # before the header, for which the sender waits longest
            self._deliver(self._receive(group, medium))

    def _receive(self, group: ProcessGroup, medium: torch.device) -> KVChunk:
        spec = self.spec
        header = group.receive(torch.empty(4, dtype=torch.int64), _SENDER, FOREVER)
        number, offset, pages, size = header.tolist()
        transfer, cache_group = divmod(number, len(spec.shards))
        shard = spec.shards[cache_group]
        if size != pages * page_bytes(shard, spec.page_size):
            raise RuntimeError(f"{pages} pages were announced as {size} bytes")
        data = torch.empty(size, dtype=torch.uint8, device=medium)
        data = group.receive(data, _SENDER, _CHUNK_DEADLINE).to(spec.device)
        if data.is_cuda:  # or this thread could reuse the memory before a step has read it
            data.record_stream(torch.cuda.default_stream(spec.device))
        return KVChunk(transfer, cache_group, offset, pages, shard, data)


def _check_reachable(address: str) -> None:
    """A short timeout on the store itself would also count torch's reverse DNS look-up."""
    try:
        socket.create_connection(split_address(address), _CONNECT_DEADLINE.total_seconds()).close()
    except OSError as error:
        raise RuntimeError(f"a rank cannot reach the bootstrap port {address}: {error}") from None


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
