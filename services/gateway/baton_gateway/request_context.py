"""One request's state in the gateway: who sent it, and its progress and outcome."""

import asyncio
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar
from urllib.parse import quote

from opentelemetry.trace import Span

from baton_core.generation import Caller
from baton_gateway import limits
from baton_gateway.errors import CLIENT_LEFT, Failure, describe
from baton_gateway.events import Usage
from baton_gateway.metrics import Metrics
from baton_gateway.tenant import Tenant
from baton_gateway.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

ID_HEADER = "x-request-id"
_HEADER_SAFE = bytes(range(0x21, 0x7F))


def new_id() -> str:
    return secrets.token_hex(12)


def id_header(request_id: str) -> dict[str, str]:
    return {ID_HEADER: quote(request_id, _HEADER_SAFE)}


def given_id(headers: Mapping[str, str]) -> str | None:
    """A proxy may have put it there, so one that is too long is replaced and not refused."""
    given = headers.get(ID_HEADER, "")
    return given if 0 < len(given) <= limits.REQUEST_ID_LENGTH else None


@dataclass(eq=False, slots=True)
class RequestContext:
    route: str
    span: Span
    threads: Threads
    metrics: Metrics
    headers: Mapping[str, str]
    tenant: Tenant
    reply_headers: dict[str, str] = field(default_factory=dict)
    session: str | None = None
    body: bytes | None = None  # only if it is to be logged
    size: int = 0  # of the body, in bytes

    id: str = field(default_factory=new_id)
    caller: Caller = field(default_factory=Caller)  # with the id that the caller knows it by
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
    deadline: asyncio.TimerHandle | None = None
    _interruption: Exception | None = None
    _waiting: asyncio.Timeout | None = None

    @property
    def request_id(self) -> str:
        return self.caller.request_id

    def identify(self, caller: Caller) -> None:
        self.caller = caller
        self.reply_headers |= id_header(caller.request_id)

    def interrupt(self, error: Exception) -> None:
        """Have the request fail with this error, now or as soon as it is `interruptible`."""
        if self._interruption is None:
            self._interruption = error
            if self._waiting:
                self._waiting.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        if self._interruption:
            raise self._interruption
        try:
            async with asyncio.timeout(None) as self._waiting:
                yield
        except TimeoutError as error:
            raise self._interruption or error from None
        finally:
            self._waiting = None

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
