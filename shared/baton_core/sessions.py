"""Where gateways keep small, expiring records: in Redis, or in memory."""

import json
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from baton_core.errors import StartupError

FORMAT_VERSION = 1
LIFETIME_SECONDS = 24 * 3600.0
_REDIS_TIMEOUT_SECONDS = 2.0

Record = dict[str, Any]


class StoreError(Exception):
    """The store cannot be reached just now."""


class SessionStore(ABC):
    """JSON records, filed by kind and name. Each expires a while after it was last written."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def get(self, kind: str, name: str) -> Record | None:
        """A record in another version's format counts as absent."""
        try:
            record = json.loads(await self._read(_key(kind, name)) or b"null")
        except ValueError:
            return None
        if isinstance(record, dict) and record.pop("version", None) == FORMAT_VERSION:
            return record
        return None

    async def put(
        self, kind: str, name: str, record: Record, lifetime: float = LIFETIME_SECONDS
    ) -> None:
        value = json.dumps({"version": FORMAT_VERSION, **record}, ensure_ascii=False)
        await self._write(_key(kind, name), value.encode(), lifetime)

    @abstractmethod
    async def _read(self, key: str) -> bytes | str | None: ...

    @abstractmethod
    async def _write(self, key: str, value: bytes, lifetime: float) -> None: ...


def _key(kind: str, name: str) -> str:
    return f"baton:default:{kind}:{quote(name, safe='')}"


class MemoryStore(SessionStore):
    """For a lone gateway. Past `capacity` bytes, the records written longest ago make room."""

    def __init__(self, capacity: int = 256 << 20) -> None:
        self._free = capacity
        self._records: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def _read(self, key: str) -> bytes | None:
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


class RedisStore(SessionStore):
    def __init__(self, url: str) -> None:
        self._server = url.rpartition("@")[2].partition("?")[0]  # without credentials
        try:
            # The default pool fails callers beyond its size, and `from_url` never retries, so a
            # connection left over from before a restart would cost a request.
            pool = BlockingConnectionPool.from_url(
                url,
                timeout=_REDIS_TIMEOUT_SECONDS,
                socket_timeout=_REDIS_TIMEOUT_SECONDS,
                socket_connect_timeout=_REDIS_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), retries=1),
            )
        except ValueError as error:
            raise StartupError(f"--redis-url: {error}") from None
        self._redis = Redis.from_pool(pool)

    async def start(self) -> None:
        try:
            with self._reaching():
                await self._redis.ping()
        except StoreError as error:
            raise StartupError(f"--redis-url: {error}") from None

    async def close(self) -> None:
        await self._redis.aclose()

    async def _read(self, key: str) -> bytes | str | None:
        with self._reaching():
            return await self._redis.get(key)

    async def _write(self, key: str, value: bytes, lifetime: float) -> None:
        with self._reaching():
            await self._redis.set(key, value, px=round(lifetime * 1000))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            raise StoreError(f"cannot use Redis at {self._server}: {error}") from None
