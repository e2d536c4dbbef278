"""Where gateways keep small, expiring records: in Redis, or in memory."""

import json
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
import redis

from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_gateway.store.redis_primary import primary_of

T = TypeVar("T")

FORMAT_VERSION = 1
LIFETIME_SECONDS = 24 * 3600.0
_LIFETIME_MS = round(LIFETIME_SECONDS * 1000)

# `RecordStore.update` in one step, so that gateways cannot overwrite each other's counts.
_UPDATE_SCRIPT = """
local values, counts = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local is_json, record = pcall(function()
    return cjson.decode(redis.call('GET', KEYS[1]) or ARGV[1])
end)
if not is_json or type(record) ~= 'table' or record.version ~= values.version then return end
for name, value in pairs(record) do
    -- cjson would write [] back as {}, and round a number to 14 digits.
    if type(value) == 'table' then return end
    if type(value) == 'number' and (value % 1 ~= 0 or math.abs(value) >= 1e14) then return end
    local new = values[name] or counts[name] or cjson.null
    if type(new) ~= type(value) and new ~= cjson.null and value ~= cjson.null then return end
end
for name, value in pairs(values) do record[name] = value end
for name, count in pairs(counts) do record[name] = (tonumber(record[name]) or 0) + count end
redis.call('SET', KEYS[1], cjson.encode(record), 'PX', ARGV[3])
"""
# `RecordStore.swap`. An empty string stands for no record.
_SWAP_SCRIPT = """
if (redis.pcall('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then
    redis.call('DEL', KEYS[1])
else
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
end
return 1
"""

Record = dict[str, Any]


class StoreError(Exception):
    """The store cannot be reached just now."""


class RecordStore(ABC):
    """JSON records, filed by kind and name. Each expires a while after it was last written.

    Gateways of several releases may share a store. What is not a record of this format's version
    reads as absent.
    """

    def __init__(self, mesh_name: str) -> None:
        self._mesh_name = mesh_name

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def get(self, kind: str, name: str) -> Record | None:
        [value] = await self.read(kind, [name])
        return _decode(value)

    async def put(
        self, kind: str, name: str, record: Record, lifetime: float = LIFETIME_SECONDS
    ) -> None:
        await self._write(self._key(kind, name), _encode(record), lifetime)

    @abstractmethod
    async def update(self, kind: str, name: str, values: Record, counts: Mapping[str, int]) -> None:
        """Set some fields of a record and add to others. It is made if it is absent.

        Only a flat record of strings and integers is updated. Anything else is left as it is.
        """

    @abstractmethod
    async def delete(self, kind: str, name: str) -> bool:
        """Whether there was such a record."""

    @abstractmethod
    async def read(self, kind: str, names: Sequence[str]) -> list[bytes | None]:
        """The stored bytes of each record, whatever its version, in one round trip."""

    @abstractmethod
    async def swap(self, kind: str, name: str, old: bytes | None, new: bytes | None) -> bool:
        """Whether the record was still `old`, and so is now `new`. None stands for no record."""

    @abstractmethod
    async def renew(self, kind: str, names: Sequence[str]) -> bool:
        """Start each record's lifetime again. Whether all of them exist."""

    @abstractmethod
    async def _write(self, key: str, value: bytes, lifetime: float) -> None: ...

    def _key(self, kind: str, name: str) -> str:
        return f"baton:{self._mesh_name}:{kind}:{quote(name, safe='')}"


def _encode(record: Record) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **record}, ensure_ascii=False).encode()


def _decode(value: bytes | None) -> Record | None:
    try:
        record = msgspec.json.decode(value or b"null")
    except (ValueError, RecursionError):
        return None
    if isinstance(record, dict) and record.pop("version", None) == FORMAT_VERSION:
        return record
    return None


class MemoryStore(RecordStore):
    """For a lone gateway. Past `capacity` bytes, the records written longest ago make room."""

    def __init__(self, capacity: int = 256 << 20) -> None:
        super().__init__("memory")
        self._free = capacity
        self._records: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def update(self, kind: str, name: str, values: Record, counts: Mapping[str, int]) -> None:
        record = await self.get(kind, name) or {}  # nothing here yields to another task
        sums = {field: record.get(field, 0) + count for field, count in counts.items()}
        await self.put(kind, name, record | values | sums)

    async def delete(self, kind: str, name: str) -> bool:
        key = self._key(kind, name)
        found = self._find(key) is not None
        if found:
            self._drop(key)
        return found

    async def read(self, kind: str, names: Sequence[str]) -> list[bytes | None]:
        return [self._find(self._key(kind, name)) for name in names]

    async def swap(self, kind: str, name: str, old: bytes | None, new: bytes | None) -> bool:
        key = self._key(kind, name)
        if self._find(key) != old:
            return False
        if new is None:
            await self.delete(kind, name)
        else:
            await self._write(key, new, LIFETIME_SECONDS)
        return True

    async def renew(self, kind: str, names: Sequence[str]) -> bool:
        values = await self.read(kind, names)
        for name, value in zip(names, values, strict=True):
            if value is not None:
                await self._write(self._key(kind, name), value, LIFETIME_SECONDS)
        return None not in values

    def _find(self, key: str) -> bytes | None:
        expiry, value = self._records.get(key, (0.0, None))
        return value if time.monotonic() < expiry else None

    async def _write(self, key: str, value: bytes, lifetime: float) -> None:
        if key in self._records:
            self._drop(key)
        self._records[key] = (time.monotonic() + lifetime, value)
        self._free -= len(key) + len(value)
        while self._free < 0:
            self._drop(next(iter(self._records)))

    def _drop(self, key: str) -> None:
        _, value = self._records.pop(key)
        self._free += len(key) + len(value)


class RedisStore(RecordStore):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.mesh_name)
        self._primary = primary_of(settings)
        self._redis = self._primary.client
        self._update = self._redis.register_script(_UPDATE_SCRIPT)
        self._swap = self._redis.register_script(_SWAP_SCRIPT)

    async def start(self) -> None:
        try:
            await self._run(self._primary.start)
        except StoreError as error:
            raise StartupError(f"--redis-url: {error}") from None

    async def close(self) -> None:
        await self._primary.close()

    async def update(self, kind: str, name: str, values: Record, counts: Mapping[str, int]) -> None:
        arguments = (_encode(values), json.dumps(counts), _LIFETIME_MS)
        await self._run(lambda: self._update([self._key(kind, name)], arguments))

    async def delete(self, kind: str, name: str) -> bool:
        return bool(await self._run(lambda: self._redis.delete(self._key(kind, name))))

    async def read(self, kind: str, names: Sequence[str]) -> list[bytes | None]:
        async def read_all() -> list[Any]:
            pipeline = self._redis.pipeline(transaction=False)
            for name in names:
                # GET would fail on a key of another Redis type, which MGET gives as nil. A cluster
                # of one shard takes only one key in each command.
                pipeline.mget(self._key(kind, name))
            return await pipeline.execute()

        return [value for [value] in await self._run(read_all)]

    async def swap(self, kind: str, name: str, old: bytes | None, new: bytes | None) -> bool:
        arguments = (old or b"", new or b"", _LIFETIME_MS)
        return bool(await self._run(lambda: self._swap([self._key(kind, name)], arguments)))

    async def renew(self, kind: str, names: Sequence[str]) -> bool:
        async def renew_all() -> list[Any]:
            pipeline = self._redis.pipeline(transaction=False)
            for name in names:
                pipeline.pexpire(self._key(kind, name), _LIFETIME_MS)
            return await pipeline.execute()

        return all(await self._run(renew_all))

    def script(self, source: str) -> Callable[[str, str, Sequence[str | int]], Awaitable[Any]]:
        """A function that runs this Lua on the key of a kind and a name, with some arguments."""
        script = self._redis.register_script(source)
        return lambda kind, name, arguments: self._run(
            lambda: script([self._key(kind, name)], arguments)
        )

    async def _write(self, key: str, value: bytes, lifetime: float) -> None:
        await self._run(lambda: self._redis.set(key, value, px=round(lifetime * 1000)))

    async def _run(self, command: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._primary.run(command)
        except (redis.RedisError, OSError) as error:
            raise StoreError(f"cannot use Redis at {self._primary.name}: {error}") from None
