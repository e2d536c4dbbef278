"""Holds each tenant to its limits: across the gateways through Redis, or else in this one alone."""

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NoReturn

from baton_core.tasks import Background
from baton_gateway.errors import RateLimitError
from baton_gateway.request_context import RequestContext
from baton_gateway.store.records import RecordStore, RedisStore, StoreError
from baton_gateway.tenant import Tenant
from baton_gateway.tenants.meters import Change, LocalMeter, Reading, RedisMeter

log = logging.getLogger(__name__)

RENEW_SECONDS = 2.0
_TIMEOUT_SECONDS = 0.5
_RETRY_SECONDS = 2.0  # for so long after Redis has failed, nobody waits for it


@dataclass(slots=True)
class _Lease:
    charged: int = 0  # tokens
    prompt_tokens: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # so that its changes stay in order


class Limiter:
    def __init__(self, store: RecordStore) -> None:
        self._local = LocalMeter()  # it always counts, so that it is ready when Redis fails
        self._shared = RedisMeter(store) if isinstance(store, RedisStore) else None
        self._leases: dict[RequestContext, _Lease] = {}
        self._background = Background()
        self._retry_at = 0.0

    async def close(self) -> None:
        await self._background.close()

    async def take(self, context: RequestContext, prompt: int = 0, output: int = 0) -> None:
        """Count the request as running, and charge it in advance. Raises `RateLimitError`."""
        tenant = context.tenant
        if not tenant.has_limits:
            return
        is_first = context not in self._leases
        lease = self._leases.setdefault(context, _Lease())  # a caller may leave while Redis answers
        lease.prompt_tokens = prompt
        tokens = prompt + output
        change = Change(held=(context.id,), tokens=tokens, may_refuse=True)
        reading = await asyncio.shield(self._background.start(self._take(tenant, change, lease)))
        context.reply_headers |= _headers(tenant, reading)
        if reading.is_refused:
            if is_first:
                del self._leases[context]
            raise _refusal(tenant, reading, tokens)

    def release(self, context: RequestContext) -> asyncio.Task[None] | None:
        """Settle what the request really used. It goes on if its caller is cancelled."""
        if (lease := self._leases.pop(context, None)) is None:
            return None
        return self._background.start(self._settle(context, lease))

    async def renew_leases(self) -> NoReturn:
        """A long reply is also charged as it goes, so that others are not let in on its tokens."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            by_tenant = defaultdict[Tenant, list[RequestContext]](list)
            for context in self._leases:
                if context.accepted.is_set():
                    by_tenant[context.tenant].append(context)
            for tenant, contexts in by_tenant.items():
                tokens = sum(map(self._catch_up, contexts))
                self._background.start(self._renew(tenant, contexts, tokens))

    def _catch_up(self, context: RequestContext) -> int:
        lease = self._leases[context]
        owed = max(_used(context, lease) - lease.charged, 0)
        lease.charged += owed
        return owed

    async def _take(self, tenant: Tenant, change: Change, lease: _Lease) -> Reading:
        async with lease.turn:
            reading = await self._apply(tenant, change)
            lease.charged += 0 if reading.is_refused else change.tokens
            return reading

    async def _renew(self, tenant: Tenant, contexts: list[RequestContext], tokens: int) -> None:
        await self._apply(tenant, Change(tuple(each.id for each in contexts), tokens=tokens))
        # A release may have overtaken that, and been undone by it.
        if ended := tuple(each.id for each in contexts if each not in self._leases):
            await self._apply(tenant, Change(released=ended))

    async def _settle(self, context: RequestContext, lease: _Lease) -> None:
        async with lease.turn:
            change = Change(released=(context.id,), tokens=_used(context, lease) - lease.charged)
            await self._apply(context.tenant, change)

    async def _apply(self, tenant: Tenant, change: Change) -> Reading:
        reading = await self._apply_shared(tenant, change)
        if reading is None:
            return self._local.apply(tenant, change)
        if not reading.is_refused:
            self._local.apply(tenant, replace(change, may_refuse=False))
        return reading

    async def _apply_shared(self, tenant: Tenant, change: Change) -> Reading | None:
        if self._shared is None or time.monotonic() < self._retry_at:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                reading = await self._shared.apply(tenant, change)
        except (StoreError, TimeoutError) as error:
            if not self._retry_at:
                log.warning("each gateway counts its own limits: %s", str(error) or "Redis is slow")
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None
        self._retry_at = 0
        return reading


def _used(context: RequestContext, lease: _Lease) -> int:
    """A prompt that a worker took counts even if its caller left before the first token."""
    return lease.prompt_tokens * context.accepted.is_set() + context.usage.output_tokens


def _seconds_until(tokens: int, tenant: Tenant, reading: Reading) -> int:
    capacity = tenant.tokens_per_minute or 1
    return ceil(max(min(tokens, capacity) - reading.tokens, 0) * 60 / capacity)


def _headers(tenant: Tenant, reading: Reading) -> dict[str, str]:
    """OpenAI's. Its requests are those of a minute, and ours those that run at once."""
    values: dict[str, object] = {}
    if most := tenant.max_concurrent_requests:
        values["limit-requests"] = most
        values["remaining-requests"] = max(most - reading.running, 0)
        values["reset-requests"] = "1s"
    if capacity := tenant.tokens_per_minute:
        values["limit-tokens"] = capacity
        values["remaining-tokens"] = max(reading.tokens, 0)
        values["reset-tokens"] = f"{_seconds_until(capacity, tenant, reading)}s"
    return {f"x-ratelimit-{name}": str(value) for name, value in values.items()}


def _refusal(tenant: Tenant, reading: Reading, tokens: int) -> RateLimitError:
    seconds = _seconds_until(max(tokens, 1), tenant, reading) if tenant.tokens_per_minute else 0
    if seconds:
        limit = f"{tenant.tokens_per_minute} tokens per minute"
    else:
        limit = f"{tenant.max_concurrent_requests} requests at once"
    message = f"The key {tenant.name!r} has reached its limit of {limit}."
    return RateLimitError(message, max(seconds, 1))
