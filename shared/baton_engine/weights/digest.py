"""Tells checkpoints apart by their tensors, however those are sharded and wherever they came from.

The hub's file hashes would miss a file that was edited in its cache, and a copied folder has none.
So the ranks hash the tensors themselves, each once, while it is in memory for loading.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from math import prod
from typing import TypeVar

import msgspec
from xxhash import xxh3_128_hexdigest

from baton_core.errors import StartupError
from baton_engine.distributed.topology import Group
from baton_engine.weights.files import WeightFiles

T = TypeVar("T")

# Release 0.1.0 knows only this sample, so it must stay as it is for the two to work together.
_SAMPLED_TENSORS = 2048
_SAMPLED_BYTES = 1024


@dataclass(frozen=True)
class Digest:
    whole: str
    sampled: str


class Hashes:
    def __init__(self, files: WeightFiles, threads: int = 1) -> None:
        self._files = files
        self._threads = threads
        self._known: dict[str, str] = {}

    def of(self, name: str) -> str:
        """XXH3 is as fast as memory, and releases the GIL. It detects accidents, not forgeries."""
        if name not in self._known:
            stored = self._files.slice(name)
            content = xxh3_128_hexdigest(self._files.stored_bytes(name).numpy().data)
            self._known[name] = f"{stored.get_dtype()} {stored.get_shape()} {content}"
        return self._known[name]

    def digest(self) -> Digest:
        """Reads every tensor that has not been hashed `while_loading`."""
        names = list(self._files)
        whole = blake2b(digest_size=16)
        for name in names:
            whole.update(f"{name} {self.of(name)}\n".encode())
        sampled = blake2b(digest_size=8)
        for name in names[:: -(-len(names) // _SAMPLED_TENSORS)]:
            opening = self._files.stored_bytes(name)[:_SAMPLED_BYTES]
            sampled.update(name.encode() + opening.numpy().tobytes())
        return Digest(whole.hexdigest(), sampled.hexdigest())

    @contextmanager
    def while_loading(self, needed: set[str], world: Group) -> Iterator[Callable[[str], None]]:
        """Hash this rank's share on threads, and at the end learn the other ranks' hashes.

        `needed` are the tensors that this rank loads. Call the result as it reads each one: running
        ahead of it would read a checkpoint twice that is larger than the page cache.
        """
        own = self.tensors_to_hash(needed, world)
        pending: dict[str, Future[str]] = {}
        with ThreadPoolExecutor(self._threads, "digest") as pool:

            def on_read(name: str) -> None:
                if name in own and name not in pending:
                    pending[name] = pool.submit(self.of, name)

            for name in sorted(own - needed):
                on_read(name)
            yield on_read
        hashes = {name: future.result() for name, future in pending.items()}
        for theirs in _from_every_rank(hashes, world):
            self._known.update(theirs)

    def tensors_to_hash(self, needed: set[str], world: Group) -> set[str]:
        """A tensor goes to a rank that reads it anyway, so that no other machine fetches it."""
        names = list(self._files)
        if len(set(_from_every_rank(xxh3_128_hexdigest(str(names).encode()), world))) > 1:
            raise StartupError("the ranks of this worker have checkpoints with different tensors")
        readers = defaultdict(list)
        for rank, theirs in enumerate(_from_every_rank(list(needed), world)):
            for name in theirs:
                readers[name].append(rank)
        elements: Counter[int] = Counter()  # that each rank has to hash
        own = set()
        for name in names:
            rank = min(readers[name] or range(world.size), key=elements.__getitem__)
            elements[rank] += prod(self._files.slice(name).get_shape())
            if rank == world.rank:
                own.add(name)
        return own


def _from_every_rank(value: T, world: Group) -> list[T]:
    if world.size == 1:
        return [value]
    message = msgspec.msgpack.encode(value)
    return [msgspec.msgpack.decode(each) for each in world.exchange([message] * world.size)]
