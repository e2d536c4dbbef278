"""Counts a tenant's running requests and its tokens, in Redis or in this gateway.

Tokens are a bucket that holds a minute's worth, and fills evenly. A running request is a lease,
which lapses if its gateway dies.
"""

import json
import time
from dataclasses import asdict, dataclass, field
from math import floor

from baton_gateway.store.records import RedisStore
from baton_gateway.tenant import Tenant

LEASE_SECONDS = 15

# `LocalMeter.apply` in one step, by the server's clock.
_SCRIPT = """
local change = cjson.decode(ARGV[1])
local most, capacity, lease_seconds = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local fields, account = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #fields, 2 do account[fields[i]] = tonumber(fields[i + 1]) end
local elapsed = math.max(now - (account.at or now), 0)
local tokens = math.min((account.tokens or capacity) + elapsed * capacity / 60, capacity)
account.tokens, account.at = nil, nil
for _, lease in ipairs(change.released) do account[lease] = 0 end
local running, new = 0, 0
for lease, expiry in pairs(account) do
    if expiry > now then
        running = running + 1
    else
        account[lease] = nil
        redis.call('HDEL', KEYS[1], lease)
    end
end
for _, lease in ipairs(change.held) do
    if not account[lease] then new = new + 1 end
end
local is_crowded = most > 0 and new > 0 and running + new > most
local is_short = capacity > 0 and tokens < math.min(math.max(change.tokens, 1), capacity)
local is_refused = change.may_refuse and (is_crowded or is_short)
if not is_refused then
    running = running + new
    if capacity > 0 then tokens = math.min(tokens - change.tokens, capacity) end
    for _, lease in ipairs(change.held) do
        redis.call('HSET', KEYS[1], lease, now + lease_seconds)
    end
end
if capacity > 0 then
    redis.call('HSET', KEYS[1], 'tokens', tokens, 'at', now)
end
local refill = capacity > 0 and 60 * (capacity - tokens) / capacity or 0
redis.call('EXPIRE', KEYS[1], math.ceil(refill + lease_seconds))
return {is_refused and 1 or 0, running, math.floor(tokens)}
"""


@dataclass(frozen=True, slots=True)
class Change:
    held: tuple[str, ...] = ()  # leases to take or renew
    released: tuple[str, ...] = ()
    tokens: int = 0  # below 0 gives some back
    may_refuse: bool = False


@dataclass(frozen=True, slots=True)
class Reading:
    """After a change, or without it if it was refused."""

    is_refused: bool
    running: int
    tokens: int  # below 0 is a debt


@dataclass(slots=True)
class _Account:
    tokens: float = float("inf")
    at: float = 0
    leases: set[str] = field(default_factory=set)


class LocalMeter:
    def __init__(self) -> None:
        self._accounts: dict[str | None, _Account] = {}

    def apply(self, tenant: Tenant, change: Change) -> Reading:
        """A request for more than the bucket holds is let in once it is full."""
        account = self._accounts.setdefault(tenant.id, _Account())
        most = tenant.max_concurrent_requests
        capacity = tenant.tokens_per_minute
        now = time.monotonic()
        if capacity:
            account.tokens = min(account.tokens + (now - account.at) * capacity / 60, capacity)
            account.at = now
        account.leases -= set(change.released)
        new = set(change.held) - account.leases
        is_crowded = most and new and len(account.leases) + len(new) > most
        is_short = capacity and account.tokens < min(max(change.tokens, 1), capacity)
        is_refused = change.may_refuse and bool(is_crowded or is_short)
        if not is_refused:
            account.leases |= new
            if capacity:
                account.tokens = min(account.tokens - change.tokens, capacity)
        return Reading(is_refused, len(account.leases), floor(account.tokens) if capacity else 0)


class RedisMeter:
    def __init__(self, store: RedisStore) -> None:
        self._run = store.script(_SCRIPT)

    async def apply(self, tenant: Tenant, change: Change) -> Reading:
        """Raises `StoreError`."""
        limits = tenant.max_concurrent_requests or 0, tenant.tokens_per_minute or 0
        arguments = json.dumps(asdict(change)), *limits, LEASE_SECONDS
        is_refused, running, tokens = await self._run("limits-v1", tenant.id or "", arguments)
        return Reading(bool(is_refused), running, tokens)
