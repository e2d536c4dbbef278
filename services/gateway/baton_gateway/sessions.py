"""Sessions: where a conversation's pages are, and what it has used. Each key sees only its own."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Coroutine
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import msgspec

from baton_core.tasks import Background
from baton_gateway import limits
from baton_gateway.errors import NotFoundError
from baton_gateway.events import Usage
from baton_gateway.request_context import RequestContext
from baton_gateway.routing.router import Placement
from baton_gateway.store.records import Record, RecordStore, StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_SECONDS = 0.25  # placement only saves work, so a slow store must not cost more


@dataclass(frozen=True, slots=True)
class _Activity:
    turns: int = 0
    updated_at: int | None = None


@dataclass(frozen=True, slots=True)
class _Session:
    """In the store, the fields of these parts stand side by side in one flat record."""

    activity: _Activity
    placement: Placement
    usage: Usage


class Sessions:
    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._background = Background()
        self._is_failing = False

    async def close(self) -> None:
        await self._background.close()

    async def placement_of(self, context: RequestContext) -> Placement:
        if not context.session:
            return Placement()
        reading = self._start_logging_errors(self._read(context.tenant.id, context.session))
        await asyncio.wait([reading], timeout=_TIMEOUT_SECONDS)
        found = reading.result() if reading.done() else None
        return found.placement if found else Placement()

    async def add_turn(self, context: RequestContext, placement: Placement) -> None:
        """The write goes on if this is cancelled."""
        if context.session and context.accepted.is_set():
            values = asdict(placement) | {"updated_at": int(time.time())}
            counts = asdict(context.usage) | {"turns": 1}
            address = _address(context.tenant.id, context.session)
            writing = self._start_logging_errors(self._store.update(*address, values, counts))
            await asyncio.wait([writing], timeout=_TIMEOUT_SECONDS)

    async def describe(self, tenant: str | None, session: str) -> Record:
        if (found := await self._read(tenant, session)) is None:
            raise _not_found(session)
        return {
            "id": session,
            "object": "session",
            **asdict(found.activity),
            "placement": asdict(found.placement),
            "usage": asdict(found.usage),
        }

    async def delete(self, tenant: str | None, session: str) -> Record:
        if not await self._store.delete(*_address(tenant, session)):
            raise _not_found(session)
        return {"id": session, "object": "session", "deleted": True}

    async def _read(self, tenant: str | None, session: str) -> _Session | None:
        """A record of another shape counts as absent."""
        record = await self._store.get(*_address(tenant, session))
        parts = {"activity": record, "placement": record, "usage": record}
        try:
            return msgspec.convert(parts, _Session)
        except msgspec.ValidationError:
            return None

    def _start_logging_errors(self, call: Coroutine[Any, Any, T]) -> asyncio.Task[T | None]:
        async def attempt() -> T | None:
            try:
                result = await call
            except StoreError as error:
                if not self._is_failing:
                    log.warning("sessions are not being recorded: %s", error)
                self._is_failing = True
                return None
            self._is_failing = False
            return result

        return self._background.start(attempt())


def _address(tenant: str | None, session: str) -> tuple[str, str]:
    if len(session) > limits.SESSION_ID_LENGTH:
        session = hashlib.sha256(session.encode()).hexdigest()
    return f"session:{tenant}" if tenant else "session", session


def _not_found(session: str) -> NotFoundError:
    return NotFoundError(
        f"The session {session!r} does not exist, or has expired.", code="session_not_found"
    )
