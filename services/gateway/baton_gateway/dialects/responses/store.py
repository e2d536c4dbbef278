"""Stores each turn of a conversation once, and deletes it."""

import dataclasses
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from baton_core.errors import RequestError
from baton_gateway.dialects.base import Json
from baton_gateway.dialects.responses import records
from baton_gateway.dialects.responses.items import Item
from baton_gateway.dialects.responses.reader import (
    Chain,
    ResponseReader,
    TurnLocation,
    record_names,
    response_id_for,
)
from baton_gateway.dialects.responses.records import KIND, POINTER_KIND, Record, Turn
from baton_gateway.dialects.responses.stored import StoredResponse, as_history
from baton_gateway.errors import NotFoundError
from baton_gateway.gateway import Gateway
from baton_gateway.request_context import RequestContext
from baton_gateway.store.records import StoreError

_RECORD_BYTES = 256 << 10  # a record is rewritten to add a turn, so a larger one takes no more
_NEW_ITEMS = 64  # how many of an input's last items may be new, for the rest to be recognised


@dataclass(frozen=True, slots=True)
class History:
    """A new response's whole input."""

    items: list[Item]
    chain: Chain | None = None
    known: int = 0  # how many of the items the chain holds
    digest: str | None = None  # of the items, if a later request may send them all again


class ResponseStore:
    """Writes for one request."""

    def __init__(self, gateway: Gateway, context: RequestContext) -> None:
        self.reader = ResponseReader(gateway, context)
        self._store = gateway.store
        self._context = context

    async def continued(self, response_id: str, items: list[Item]) -> History:
        """The history of a request that names the response before it."""
        try:
            chain = await self.reader.chain(response_id)
        except NotFoundError as error:
            field = "previous_response_id"
            raise NotFoundError(str(error), field, "previous_response_not_found") from None
        earlier = chain.response.input + as_history(chain.response.output)
        return History(earlier + items, chain, len(earlier))

    async def recognised(self, items: list[Item]) -> History:
        """The history of a request that sends it all. It may start with an earlier one's input."""
        *prefixes, digest = await self._context.offload(_digests, self._context.tenant.id, items)
        candidates = prefixes[1:][-_NEW_ITEMS:]
        with suppress(StoreError, RequestError):  # then all of it is stored anew
            for pointer in reversed(await self._store.read(POINTER_KIND, candidates)):
                if response_id := records.decode_pointer(pointer):
                    chain = await self.reader.chain(response_id)
                    return History(items, chain, len(chain.response.input), digest)
        return History(items, digest=digest)

    def new_id(self, history: History, request_id: str) -> str:
        joined = self._joinable(history)
        return response_id_for(request_id, joined.name if joined else None)

    async def save(self, history: History, response: StoredResponse) -> None:
        if not await self._extend(history, response):
            turn = Turn(response.id, response.fields, history.items, response.output)
            await self._start_record(None, turn)
        if history.digest:
            [old] = await self._store.read(POINTER_KIND, [history.digest])
            new = records.encode_pointer(response.id)
            await self._store.swap(POINTER_KIND, history.digest, old, new)

    async def delete(self, response_id: str) -> None:
        """Its text goes at once, unless a later response has it as input."""
        while True:
            location = await self.reader.find(response_id)
            turns = _marked(location, is_deleted=True)
            while turns and turns[-1].is_deleted and not turns[-1].has_branch:
                turns.pop()
            if await self._rewrite(location, turns):
                return

    async def _extend(self, history: History, response: StoredResponse) -> bool:
        """Store only what is new. False if the rest is not stored, or has gone meanwhile."""
        chain = history.chain
        # Gateways of release 0.1.0 still read a record of version 1, so it must stay as it is.
        if chain is None or chain.last.record.is_version_1:
            return False
        if not await self._store.renew(KIND, chain.names):
            return False
        before = chain.response
        turn = Turn(
            response.id,
            await self._context.offload(_changes, before.fields, response.fields),
            history.items[history.known :],
            response.output,
            follows_output=history.known > len(before.input),
        )
        joined = self._joinable(history)
        if joined and await self._rewrite(joined, [*joined.record.turns, turn]):
            return True
        try:
            await self._mark_branch(before.id)
        except NotFoundError:
            return False
        await self._start_record(before.id, turn)
        return True

    def _joinable(self, history: History) -> TurnLocation | None:
        if history.chain is None:
            return None
        location = history.chain.last
        record = location.record
        is_last = location.position == len(record.turns) - 1
        has_room = record.size < _RECORD_BYTES and not record.is_version_1
        return (
            location if is_last and has_room and record.tenant == self._context.tenant.id else None
        )

    async def _mark_branch(self, response_id: str) -> None:
        while True:
            location = await self.reader.find(response_id, even_if_deleted=True)
            if location.record.turns[location.position].has_branch:
                return
            if await self._rewrite(location, _marked(location, has_branch=True)):
                return

    async def _start_record(self, parent: str | None, turn: Turn) -> None:
        stored = await self._encode(Record(self._context.tenant.id, parent, [turn]))
        await self._store.swap(KIND, record_names(turn.id)[-1], None, stored)

    async def _rewrite(self, location: TurnLocation, turns: list[Turn]) -> bool:
        """False if the record has changed since it was read."""
        record = dataclasses.replace(location.record, turns=turns)
        stored = await self._encode(record) if turns else None
        return await self._store.swap(KIND, location.name, location.stored, stored)

    async def _encode(self, record: Record) -> bytes:
        size = max(self._context.size, record.size)
        return await self._context.threads.run(size, partial(records.encode, record))


def _digests(tenant: str | None, items: Sequence[Item]) -> list[str]:
    """One for each prefix, the empty one included."""
    running = hashlib.blake2b(msgspec.json.encode(tenant), digest_size=16)
    digests = [running.hexdigest()]
    for item in items:
        running.update(msgspec.json.encode(item))
        digests.append(running.hexdigest())
    return digests


def _changes(before: Json, after: Json) -> Json:
    return {
        name: after[name] for name in after if name not in before or before[name] != after[name]
    }


def _marked(location: TurnLocation, **flags: bool) -> list[Turn]:
    turns = list(location.record.turns)
    turns[location.position] = replace(turns[location.position], **flags)
    return turns
