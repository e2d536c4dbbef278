"""The store on a decode worker's bootstrap port, where the ranks of a link find each other.

These calls block, so they are for helper threads.
"""

import socket
import threading
from collections.abc import Callable
from datetime import timedelta

from baton_core.network import split_address
from baton_engine.distributed.process_groups import Store, join_store

CONNECT_DEADLINE = timedelta(seconds=5)  # for a port that is known to be listening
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
