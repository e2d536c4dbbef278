"""How far all the ranks of a worker are with their weights."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from baton_engine.config.memory import GIB
from baton_engine.distributed.topology import Group

log = logging.getLogger(__name__)

_SECONDS = 2.0  # between reports


@contextmanager
def loading_progress(total_bytes: int, world: Group) -> Iterator[Callable[[int], None]]:
    """Call the result with each weight's bytes. The block itself must not use `world`.

    The ranks report from threads, so none waits for another until it has loaded. Two workers that
    share their weights on a CPU would otherwise each wait for a file that the other has locked.
    """
    progress = _Progress(total_bytes, world)
    thread = threading.Thread(target=progress.report_until_done, name="progress", daemon=True)
    thread.start()
    try:
        yield progress.advance
    finally:
        progress.done.set()
    thread.join()  # not after an error, which must not wait for the other ranks


class _Progress:
    def __init__(self, total_bytes: int, world: Group) -> None:
        self.done = threading.Event()
        self._total_bytes = total_bytes
        self._loaded_bytes = 0
        self._world = world
        self._began = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._loaded_bytes += nbytes

    def report_until_done(self) -> None:
        with suppress(RuntimeError):  # a lost rank, which the next collective will report
            while not self._report():
                pass

    def _report(self) -> bool:
        """Whether every rank is done."""
        is_done = self.done.wait(_SECONDS)
        own = torch.tensor([self._loaded_bytes, self._total_bytes, is_done])
        ranks = self._world.all_gather(own) if self._world.size > 1 else own[None]
        loaded, total, done = ranks.T
        seconds = time.monotonic() - self._began
        if self._world.rank == 0 and seconds >= _SECONDS:
            log.info("%s", _describe(loaded.tolist(), total.tolist(), seconds))
        return bool(done.all())


def _describe(loaded: list[int], total: list[int], seconds: float) -> str:
    gib = sum(loaded) / GIB
    line = f"loaded {gib:.1f} of {sum(total) / GIB:.1f} GiB of weights at {gib / seconds:.2f} GiB/s"
    shares = [own / whole for own, whole in zip(loaded, total, strict=True)]
    if len(shares) > 1 and (least := min(shares)) < 1:
        line += f"; the slowest of {len(shares)} ranks, {shares.index(least)}, has {least:.0%}"
    return line
