"""One request's state in the gateway: who sent it, and its progress and outcome."""

import asyncio
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar

from opentelemetry.trace import Span

from baton_gateway.errors import Failure, describe
from baton_gateway.events import Usage
from baton_gateway.metrics import Metrics
from baton_gateway.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

CLIENT_LEFT = 499  # nginx's status for it


@dataclass(eq=False, slots=True)
class RequestContext:
    route: str
    span: Span
    threads: Threads
    metrics: Metrics
    headers: Mapping[str, str]
    tenant: str | None = None
    session: str | None = None
    body: bytes | None = None  # only if it is to be logged
    size: int = 0  # of the body, in bytes

    id: str | None = None
    status: int = CLIENT_LEFT  # until it has another
    error_code: str | None = None
    # The choices that hold a slot in a worker's queue.
    unfinished: set[int] = field(default_factory=set)
    accepted: asyncio.Event = field(default_factory=asyncio.Event)  # by a worker
    started: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None
    usage: Usage = field(default_factory=Usage)
    finish_reasons: dict[int, str] = field(default_factory=dict)  # by choice
    workers: set[str] = field(default_factory=set)
    failovers: int = 0

    async def offload(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do work that grows with the request on a thread, beside that of others of its size."""
        return await self.threads.run(self.size, partial(job, *args, **kwargs))

    def count_failover(self) -> None:
        self.failovers += 1
        self.metrics.failovers.inc()

    def fail(self, error: Exception) -> Failure:
        failure = describe(error)
        self.status = failure.status
        self.error_code = failure.code
        self.unfinished.clear()
        traceback.clear_frames(error.__traceback__)  # they hold the request, and are in a cycle
        return failure
