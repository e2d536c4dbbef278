"""The host's connection from a prefill rank to a decode rank: a gloo group, and a thread for it.

These threads never touch a device. They carry headers in order, and on the route through host
memory each chunk's bytes follow its header.

A header is four int64s: transfer × cache groups + group, offset, pages and bytes. On a direct link
two more give the range of buffers. The host route is the whole protocol of release 0.1.0.
"""

import hmac
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue

import torch

from baton_engine.cache.description import KVShard, page_bytes
from baton_engine.distributed.process_groups import FOREVER, Interface, ProcessGroup, Store
from baton_engine.handoff.chunks import ChunkHeader, KVChunk
from baton_engine.handoff.rendezvous import connect_pair, reach_store, wait_until
from baton_engine.scheduling.plan import LinkSpec

SENDER = 0
RECEIVER = 1
# Neither gloo nor NCCL notices every peer that dies in the middle of a message.
CHUNK_DEADLINE = timedelta(seconds=60)


@dataclass(frozen=True, slots=True)
class PairSpec:
    link: LinkSpec
    source: int  # a rank of the sending worker
    target: int  # a rank of the receiving worker
    interface: Interface
    patience: timedelta  # for the other end, whose rank may be in the middle of a step
    shards: list[KVShard]  # what the pair carries of each cache group
    page_size: int
    wake: Callable[[], None]  # tells the step thread that there is news

    @property
    def name(self) -> str:
        """The same at both ends, and never used again."""
        return f"{self.link.id}/{self.source}>{self.target}"


class PairEnd(ABC):
    def __init__(self, spec: PairSpec, side: int) -> None:
        self.spec = spec
        self.side = side
        self.is_connected = False
        self.failure: str | None = None
        self.group: ProcessGroup | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name=spec.name, daemon=True).start()

    def close(self) -> None:
        """The step thread calls it, also when the pair has failed."""
        self._is_closed.set()

    @abstractmethod
    def _carry(self, group: ProcessGroup) -> None: ...

    def _run(self) -> None:
        spec = self.spec
        try:
            self.group = self._connect()
            if spec.link.key:
                _authenticate(self.group, spec)
            self.group.exchange([b"", b""])  # release 0.1.0 would name its GPU, to use NCCL
            self.is_connected = True
            spec.wake()
            self._carry(self.group)
        except Exception as error:  # whatever it is, the leader has to hear of it
            self.failure = str(error).partition("\n")[0] or type(error).__name__
        finally:
            self.group = None  # closes its socket, which is how the other end learns of it
            spec.wake()

    def _connect(self) -> ProcessGroup:
        spec = self.spec
        store = reach_store(spec.link.rendezvous, spec.patience)
        self._wait_for_other_end(store)
        return connect_pair(store, spec.name, self.side, spec.interface)

    def _wait_for_other_end(self, store: Store) -> None:
        """gloo would wait for it too, but could not be stopped, nor tell a firewall from a step.

        Any other key under the prefix will do, because an end of release 0.1.0 writes only gloo's.
        """
        prefix = f"{self.spec.name}/"
        own_key = f"{prefix}end {self.side}"
        store.set(own_key, "here")
        wait_until(
            lambda: any(prefix in key and own_key not in key for key in store.list_keys()),
            self._is_closed,
        )


class SendingEnd(PairEnd):
    def __init__(self, spec: PairSpec) -> None:
        self.waiting: deque[KVChunk] = deque()  # for the step thread to start them
        self._messages: SimpleQueue[tuple[list[int], KVChunk | None] | None] = SimpleQueue()
        super().__init__(spec, SENDER)

    def send(self, chunk: KVChunk) -> None:
        self.waiting.append(chunk)
        self.spec.wake()

    def announce(self, chunk: KVChunk) -> None:
        """Send its header, and on the host route its bytes."""
        header = chunk.header
        number = header.transfer * len(self.spec.shards) + header.group
        values = [number, header.offset, header.pages, len(chunk.data)]
        if self.spec.link.is_direct:
            self._messages.put(([*values, header.buffers.start, header.buffers.stop], None))
        else:
            self._messages.put((values, chunk))

    def close(self) -> None:
        self.waiting.clear()  # the thread may keep this object alive for long
        self._messages.put(None)
        super().close()

    def _carry(self, group: ProcessGroup) -> None:
        while message := self._messages.get():
            values, chunk = message
            group.send(torch.tensor(values), RECEIVER, self.spec.patience)
            if chunk:
                group.send(chunk.data, RECEIVER, CHUNK_DEADLINE)
            del chunk, message  # or it would be held until the next one comes
            self.spec.wake()


class ReceivingEnd(PairEnd):
    """Runs until the sender closes or dies."""

    def __init__(
        self, spec: PairSpec, wait_for_room: Callable[[], None], deliver: Callable[[KVChunk], None]
    ) -> None:
        """The two callbacks are for chunks that come through host memory."""
        self.announced: deque[ChunkHeader] = deque()  # for the step thread to receive
        self._wait_for_room = wait_for_room
        self._deliver = deliver
        super().__init__(spec, RECEIVER)

    def _carry(self, group: ProcessGroup) -> None:
        while True:
            if self.spec.link.is_direct:
                self.announced.append(self._receive_header(group))
            else:
                self._wait_for_room()  # before the header, for which the sender waits longest
                self._deliver(self._receive_chunk(group))
            self.spec.wake()

    def _receive_chunk(self, group: ProcessGroup) -> KVChunk:
        header = self._receive_header(group)
        shard = self.spec.shards[header.group]
        size = header.pages * page_bytes(shard, self.spec.page_size)
        data = group.receive(torch.empty(size, dtype=torch.uint8), SENDER, CHUNK_DEADLINE)
        return KVChunk(header, shard, data)

    def _receive_header(self, group: ProcessGroup) -> ChunkHeader:
        spec = self.spec
        values = torch.empty(6 if spec.link.is_direct else 4, dtype=torch.int64)
        number, offset, pages, size, *bounds = group.receive(values, SENDER, FOREVER).tolist()
        transfer, cache_group = divmod(number, len(spec.shards))
        shard = spec.shards[cache_group]
        buffers = range(*bounds) if bounds else range(len(shard))
        header = ChunkHeader(transfer, cache_group, offset, pages, buffers)
        if size != pages * page_bytes(header.part_of(shard), spec.page_size):
            raise RuntimeError(f"{pages} pages were announced as {size} bytes")
        return header


def _authenticate(group: ProcessGroup, spec: PairSpec) -> None:
    """Anyone may reach the rendezvous, so no page moves until each end has shown the key."""
    proofs = [hmac.digest(spec.link.key, f"{spec.name}/{i}".encode(), "sha256") for i in range(2)]
    shown = group.all_gather(torch.tensor(list(proofs[group.rank]), dtype=torch.uint8))
    if not hmac.compare_digest(shown.numpy().tobytes(), b"".join(proofs)):
        raise RuntimeError("the other end does not know the mesh secret")
