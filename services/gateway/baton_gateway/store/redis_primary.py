"""Connections to whichever Redis server is the primary, directly or through Sentinel."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote, urlencode, urlsplit

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from baton_core.broker_urls import BrokerUrl
from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_core.tasks import Background

T = TypeVar("T")

_TIMEOUT_SECONDS = 2.0
_TIMEOUTS = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
_CONNECTIONS = 8  # each takes a millisecond of the event loop to open
_SENTINEL_PORT = 26379
_SENTINEL_POLL_SECONDS = 1.0


class RedisPrimary:
    """The server at the URL, whose name or proxy may lead to another after a failover."""

    def __init__(self, url: BrokerUrl, options: dict[str, Any]) -> None:
        self.name = ",".join(url.hosts) + url.path
        self._pool = self._open_pool(url, options)
        self.client = Redis.from_pool(self._pool)

    async def start(self) -> None:
        await self.client.ping()
        with suppress(redis.ResponseError):  # a proxy, or an ACL, may not allow these commands
            await self._refuse_other_modes()

    async def close(self) -> None:
        await self.client.aclose()

    async def run(self, command: Callable[[], Awaitable[T]]) -> T:
        try:
            return await command()
        except redis.ReadOnlyError:  # the server was demoted, and has written nothing
            await self._pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
            await self._pool.disconnect(inuse_connections=False)
            return await command()

    def _open_pool(self, url: BrokerUrl, options: dict[str, Any]) -> BlockingConnectionPool:
        """The default pool would fail callers beyond its size."""
        if len(url.hosts) > 1:
            raise ValueError("several hosts must be Sentinels, as redis+sentinel://HOST,HOST/NAME")
        address = f"{url.scheme}://{self.name}?{urlencode(url.options)}"
        return BlockingConnectionPool.from_url(address, **options)

    async def _refuse_other_modes(self) -> None:
        mode = (await self.client.info("server")).get("redis_mode")
        if mode == "sentinel":
            raise StartupError(
                f"--redis-url: {self.name} is a Sentinel; give redis+sentinel://HOST:PORT/NAME"
            )
        if mode == "cluster" and not await self._has_one_shard():
            raise StartupError(
                f"--redis-url: {self.name} is a node of a Redis Cluster, which is not supported; "
                "give a single primary, or its Sentinels"
            )

    async def _has_one_shard(self) -> bool:
        """The primary of such a cluster holds every key, as a single server does."""
        cluster: Any = await self.client.cluster("INFO")
        return int(cluster["cluster_size"]) == 1


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Asks the Sentinels where to connect, and makes callers beyond its size wait."""


class SentinelPrimary(RedisPrimary):
    """The server that the Sentinels at the URL name as the primary."""

    _pool: _SentinelPool

    def __init__(self, url: BrokerUrl, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._background = Background()

    async def start(self) -> None:
        await super().start()
        self._background.start(self._follow_sentinels())

    async def close(self) -> None:
        await self._background.close()
        await super().close()
        await self._pool.sentinel_manager.aclose()

    async def run(self, command: Callable[[], Awaitable[T]]) -> T:
        try:
            return await super().run(command)
        except MasterNotFoundError as error:  # its message holds each client's repr, of 1 kB
            raise MasterNotFoundError(re.sub(r"<redis.*?> - ", "", str(error))) from None

    def _open_pool(self, url: BrokerUrl, options: dict[str, Any]) -> _SentinelPool:
        service, _, database = url.path.removeprefix("/").partition("/")
        if not (url.hosts and service):
            raise ValueError(f"expected {url.scheme}://HOST:PORT,HOST:PORT/NAME")
        options = options | parse_url(f"redis:///{database}?{urlencode(url.options)}")
        options["ssl"] = url.scheme.startswith("rediss")
        sentinel_options = {
            "username": options.pop("sentinel_username", None),
            "password": options.pop("sentinel_password", None),
            **{name: options[name] for name in options if name.startswith(("ssl", "socket_"))},
        }
        hosts = [urlsplit(f"//{host}") for host in url.hosts]
        addresses = [(host.hostname or "", host.port or _SENTINEL_PORT) for host in hosts]
        sentinels = Sentinel(addresses, sentinel_kwargs=sentinel_options)
        return _SentinelPool(unquote(service), sentinels, **options)  # type: ignore[no-untyped-call]

    async def _follow_sentinels(self) -> NoReturn:
        """A replaced primary takes writes, and loses them, until the Sentinels get to demote it."""
        while True:
            await asyncio.sleep(_SENTINEL_POLL_SECONDS)
            with suppress(redis.RedisError, OSError):
                # This drops the connections to any other server.
                await self._pool.get_master_address()  # type: ignore[no-untyped-call]


def primary_of(settings: Settings) -> RedisPrimary:
    url = BrokerUrl.parse(settings.redis_url or "", "--redis-url")
    options: dict[str, Any] = {
        "username": url.username,
        "password": settings.redis_password or url.password,
        "max_connections": _CONNECTIONS,
        "timeout": _TIMEOUT_SECONDS,
        # Or a connection left over from before a restart would cost a request.
        "retry": Retry(NoBackoff(), retries=1, supported_errors=(redis.ConnectionError,)),
        **_TIMEOUTS,
    }
    if settings.broker_ca and url.scheme.startswith("rediss"):
        options["ssl_ca_certs"] = str(settings.broker_ca)
    uses_sentinels = url.scheme in ("redis+sentinel", "rediss+sentinel")
    try:
        return SentinelPrimary(url, options) if uses_sentinels else RedisPrimary(url, options)
    except ValueError as error:
        raise StartupError(f"--redis-url: {error}") from None
