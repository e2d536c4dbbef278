"""Finds stored responses.

A record holds consecutive turns, so a long chain is read in a few round trips. A response's id is
given out before its turn is written. It therefore names two records: the one that the turn hopes
to join, and one of its own, for when another turn got there first.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from baton_core.errors import RequestError
from baton_gateway.dialects.responses import records
from baton_gateway.dialects.responses.items import Item, response_id_of
from baton_gateway.dialects.responses.records import Record, Turn
from baton_gateway.dialects.responses.stored import StoredResponse
from baton_gateway.errors import NotFoundError
from baton_gateway.gateway import Gateway
from baton_gateway.request_context import RequestContext
from baton_gateway.store.records import StoreError

# What one request may read from the store.
READ_BYTES = 128 << 20
READ_ITEMS = 200_000
READ_RECORDS = 2048
# A tiny request can name a large history, so large ones also share a budget with all in flight.
LARGE_BYTES = 2 << 20
SHARED_BYTES = 256 << 20

_ID = re.compile(r"resp_(?P<record>[0-9a-f]{24})(?P<request>[0-9a-f]{24})")


def response_id_for(request_id: str, joined_record: str | None) -> str:
    return f"resp_{joined_record or _own_record(request_id)}{request_id}"


def record_names(response_id: str) -> list[str]:
    """Where its turn may be. The last is its own record."""
    parts = _ID.fullmatch(response_id)
    if parts is None:
        return [response_id]  # as version 1 named them
    own = _own_record(parts["request"])
    return [own] if own == parts["record"] else [parts["record"], own]


def _own_record(request_id: str) -> str:
    """A hash, since later ids repeat this name and must not give the first one's id away."""
    return hashlib.blake2b(request_id.encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class TurnLocation:
    """Where a turn was found."""

    name: str
    stored: bytes
    record: Record
    position: int


@dataclass(frozen=True, slots=True)
class Chain:
    response: StoredResponse
    last: TurnLocation
    names: list[str]  # of all its records


class ResponseReader:
    """Reads for one request, and sees only what its key may."""

    def __init__(self, gateway: Gateway, context: RequestContext) -> None:
        self._store = gateway.store
        self._in_flight = gateway.in_flight
        self._context = context
        self._bytes_read = 0
        self._items_read = 0
        self._records_read = 0

    async def get(self, response_id: str) -> StoredResponse:
        return (await self.chain(response_id)).response

    async def items(self, ids: Sequence[str]) -> dict[str, Item]:
        """The last is sought first, since its response's input usually holds the others."""
        found: dict[str, Item] = {}
        for wanted in reversed(ids):
            if wanted in found:
                continue
            try:
                response = await self.get(response_id_of(wanted))
            except NotFoundError as error:
                raise _item_not_found(wanted, str(error)) from None
            found |= await self._context.offload(response.input_by_id)
            found |= {item.id: item for item in response.output}
            if wanted not in found:
                raise _item_not_found(wanted, "Its response has no such item.")
        return found

    async def chain(self, response_id: str) -> Chain:
        last = await self.find(response_id)
        location = last
        names: list[str] = []
        runs: list[list[Turn]] = []
        while True:
            self._count(location.record)
            names.append(location.name)
            runs.append(location.record.turns[: location.position + 1])
            if location.record.parent is None:
                break
            try:
                location = await self.find(location.record.parent, even_if_deleted=True)
            except NotFoundError:
                raise _not_found(response_id, "continues one that is no longer stored") from None
        turns = [turn for run in reversed(runs) for turn in run]
        return Chain(await self._context.offload(StoredResponse.of, turns), last, names)

    async def find(self, response_id: str, *, even_if_deleted: bool = False) -> TurnLocation:
        names = record_names(response_id)
        for name, stored in zip(names, await self._store.read(records.KIND, names), strict=True):
            if stored is None:
                continue
            try:
                record = await self._decode(name, stored)
            except records.UnknownFormatError:
                reason = "is stored in an unknown format, perhaps by a newer gateway"
                raise _not_found(response_id, reason) from None
            # One that was stored without a key stays open to all who know its id.
            if record.tenant not in (None, self._context.tenant.id):
                continue
            for position, turn in enumerate(record.turns):
                if turn.id == response_id and (even_if_deleted or not turn.is_deleted):
                    return TurnLocation(name, stored, record, position)
        raise _not_found(response_id, "was not stored, or has expired")

    async def _decode(self, name: str, stored: bytes) -> Record:
        self._hold(len(stored))
        record = await self._context.threads.run(len(stored), partial(records.decode, name, stored))
        self._hold(max(record.size - len(stored), 0))
        return record

    def _hold(self, size: int) -> None:
        self._context.size += size
        self._bytes_read += size
        if self._bytes_read <= LARGE_BYTES:
            return
        others = sum(context.size for context in self._in_flight if context is not self._context)
        if others and others + self._context.size > SHARED_BYTES:
            raise StoreError(
                f"The requests in flight hold more than the limit of {SHARED_BYTES} bytes of "
                "history. Try again shortly."
            )

    def _count(self, record: Record) -> None:
        self._items_read += sum(len(turn.input) + len(turn.output) for turn in record.turns)
        self._records_read += 1
        for read, limit, unit in [
            (self._bytes_read, READ_BYTES, "bytes"),
            (self._items_read, READ_ITEMS, "items"),
            (self._records_read, READ_RECORDS, "records"),
        ]:
            if read > limit:
                raise RequestError(
                    f"The stored history is above the limit of {limit} {unit}. Send the part "
                    "that matters as input.",
                    code="history_too_long",
                )


def _not_found(response_id: str, reason: str) -> NotFoundError:
    return NotFoundError(f"The response {response_id!r} {reason}.", code="response_not_found")


def _item_not_found(item_id: str, reason: str) -> NotFoundError:
    return NotFoundError(f"The item {item_id!r} was not found. {reason}", "input", "item_not_found")
