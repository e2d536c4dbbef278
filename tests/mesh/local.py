"""Real workers on the trained V3.2, in the test's process, for a real gateway to find."""

import asyncio
import threading
from functools import partial

from tests.gateway.harness import MODEL
from tests.support.checkpoints import RECALL
from tests.support.workers import Worker, running, settings_for


def loaded(role, **flags):
    return Worker(settings_for(RECALL, served_model_name=MODEL, **flags), role)


def started(*roles, **flags):
    return running(*(loaded(role, **flags) for role in roles))


class Brake:
    """Holds up the first of the workers on which a reply reaches `tokens`, until it is released."""

    def __init__(self, workers, tokens):
        self.stopped = asyncio.get_running_loop().create_future()
        self.released = threading.Event()
        self._tokens = tokens
        self._is_unused = threading.Semaphore()
        for worker in workers:
            worker.before_step = partial(self._hold_up, worker)

    def _hold_up(self, worker, command):
        active = [each for scheduler in worker.engine.schedulers for each in scheduler.active]
        has_reached = any(each.generated >= self._tokens for each in active)
        if has_reached and self._is_unused.acquire(blocking=False):
            self.stopped.get_loop().call_soon_threadsafe(self.stopped.set_result, worker)
            while not (self.released.wait(0.01) or worker.is_stopping.is_set()):
                pass
