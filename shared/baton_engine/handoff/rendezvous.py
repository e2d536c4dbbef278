"""The store on a decode worker's bootstrap port, where the ranks of a link find each other.

These calls block, so they are for helper threads.
"""

import socket
import threading
from collections.abc import Callable
from datetime import timedelta

from torch._C import _distributed_c10d as c10d

from baton_core.network import split_address
from baton_engine.distributed.process_groups import (
    Interface,
    PeerLostError,
    ProcessGroup,
    Store,
    join_store,
)
from baton_engine.handoff.threads import in_thread

CONNECT_DEADLINE = timedelta(seconds=5)  # for a port that is known to be listening
# gloo waits five times this long to connect. It crashes the process if a connection is made or
# fails after that, so it must outlast a frozen peer and the kernel's two minutes of retries.
_GLOO_PATIENCE = timedelta(minutes=3)
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.05


def reach_store(address: str, patience: timedelta) -> Store:
    # A short timeout on the store itself would also count torch's reverse DNS look-up.
    try:
        socket.create_connection(split_address(address), CONNECT_DEADLINE.total_seconds()).close()
    except OSError as error:
        raise RuntimeError(f"a rank cannot reach the bootstrap port {address}: {error}") from None
    return join_store(address, patience)


def wait_until(condition: Callable[[], bool], is_closed: threading.Event) -> None:
    """Unlike the store's own waits, this one can be stopped."""
    seconds = _FIRST_POLL_SECONDS
    while not condition():
        if is_closed.wait(seconds):
            raise RuntimeError("the link was closed")
        seconds = min(2 * seconds, _LAST_POLL_SECONDS)


def read_key(store: Store, key: str) -> bytes:
    """The decode worker deletes a closed link's keys. One that goes during a read is empty."""
    if value := store.get(key):
        return value
    raise RuntimeError("the link was closed")


def connect_pair(store: Store, name: str, side: int, interface: Interface) -> ProcessGroup:
    """Call it once both ends are there. If it gives up, gloo goes on, and its group is dropped."""
    store.set_timeout(CONNECT_DEADLINE)
    group = in_thread(name, lambda: ProcessGroup(_GlooStore(store), name, side, 2, interface))
    try:
        return group.result(2 * CONNECT_DEADLINE.total_seconds())  # to learn the port, and reach it
    except (PeerLostError, TimeoutError) as error:
        cause = str(error) or "timed out"
        raise RuntimeError(f"the ranks cannot reach each other's ports: {cause}") from None


class _GlooStore(c10d.Store):
    """gloo crashes the process on an empty address, so it reads through this."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.set_timeout(_GLOO_PATIENCE)
        self._store = store

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys)

    def get(self, key: str) -> bytes:
        return read_key(self._store, key)
