"""Helper threads, for calls that block and that cannot be stopped."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from baton_engine.distributed.process_groups import PeerLostError

T = TypeVar("T")


def in_thread(name: str, function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not hold up the end of the process."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:  # without its traceback, which would keep a socket open
            outcome.set_exception(PeerLostError(str(error).partition("\n")[0]))

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
