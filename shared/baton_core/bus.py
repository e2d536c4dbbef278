"""A mesh's subjects on NATS, and a connection that outlives the server's outages."""

import asyncio
import logging
import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import StrEnum
from typing import Any, NoReturn

import nats.errors
from google.protobuf.message import Message
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from baton_core.broker_urls import BrokerUrl
from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_core.tasks import Background, first_of

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0  # between two heartbeats of a worker

_CONNECT_SECONDS = 3.0  # for each server
_RETRY_SECONDS = 1
_SEND_SECONDS = 1.0
_HUNG_UP = (BrokenPipeError, ConnectionResetError, nats.errors.UnexpectedEOF)
_SUBSCRIPTION_DENIED = "permissions violation for subscription"


class Topic(StrEnum):
    HEARTBEAT = "workers.heartbeat"
    GOODBYE = "workers.goodbye"
    CACHE = "cache"
    ROLL_CALL = "roll-call"  # from a new gateway, which should not route on half of the mesh


class Bus:
    """It must reach a server at first, and from then on reconnects for ever."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._servers, self._login = _servers_and_login(settings)
        self._prefix = f"baton.{settings.mesh_name}."
        self._client = Client()
        self._handlers: dict[str, Callable[[Msg], Awaitable[None]]] = {}  # by subject
        self._subscriptions: list[Subscription] = []
        self._must_subscribe = False
        self._last_error: Exception | None = None
        self._background = Background()

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    async def open(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS * len(self._servers)):
                await self._connect()
        except (OSError, ValueError, nats.errors.Error) as error:
            cause = str(self._last_error or error) or "no answer"
            if isinstance(self._last_error or error, _HUNG_UP):
                cause = "it hung up, as it does on a wrong password"
            servers = ", ".join(self._servers)
            raise StartupError(f"--nats-url: cannot reach NATS at {servers}: {cause}") from None
        self._last_error = None
        self._background.start(self._stay_connected())

    async def subscribe(self, receive: Callable[[str, bytes], object], topic: str = ">") -> None:
        """By default to every topic at once, which keeps each worker's messages in order."""

        async def deliver(message: Msg) -> None:
            receive(message.subject.removeprefix(self._prefix), message.data)

        self._handlers[self._prefix + topic] = deliver
        await _best_effort(self._renew_subscriptions())

    async def publish(self, topic: Topic, message: Message) -> None:
        """At most once. During an outage the client would queue it, and deliver it stale."""
        if self.is_connected:
            await _best_effort(
                self._client.publish(self._prefix + topic, message.SerializeToString())
            )

    async def close(self) -> None:
        await _best_effort(self._background.close())
        await _best_effort(self._client.close())  # sends what is still buffered

    async def _connect(self) -> None:
        """Tries the servers in turn until one takes the connection."""
        authority = self._settings.broker_ca
        credentials = self._settings.nats_creds
        uses_tls = authority and any(server.startswith("tls:") for server in self._servers)
        self._client = Client()
        self._subscriptions = []
        self._must_subscribe = True
        connecting = self._client.connect(
            self._servers,
            tls=ssl.create_default_context(cafile=authority) if uses_tls else None,
            user_credentials=str(credentials) if credentials else None,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RETRY_SECONDS,
            ping_interval=5,
            error_cb=self._note_error,
            reconnected_cb=self._note_recovery,
            **self._login,
        )
        await first_of(connecting)  # as its own task, since it can swallow a cancellation

    async def _stay_connected(self) -> NoReturn:
        """nats-py mends a broken connection, but closes for good after most `-ERR` messages."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._client.is_closed:
                await self._reconnect()
            if self._must_subscribe:
                await _best_effort(self._renew_subscriptions())

    async def _reconnect(self) -> None:
        self._last_error = self._client.last_error or nats.errors.ConnectionClosedError()
        log.warning("NATS closed the connection: %s", self._last_error)
        while True:
            with suppress(OSError, ValueError, nats.errors.Error):
                await self._connect()
                return await self._note_recovery()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _renew_subscriptions(self) -> None:
        self._must_subscribe = False
        while self._subscriptions:
            await self._subscriptions.pop().unsubscribe()
        for subject, deliver in self._handlers.items():
            self._subscriptions.append(await self._client.subscribe(subject, cb=deliver))

    async def _note_error(self, error: Exception) -> None:
        if self._last_error is None and not self._client.is_connecting:
            log.warning("NATS: %s", error)
        self._last_error = error
        # The server keeps the connection but forgets the subscription, which it may allow later.
        self._must_subscribe |= _SUBSCRIPTION_DENIED in str(error)

    async def _note_recovery(self) -> None:
        self._last_error = None
        log.info("Reconnected to NATS")


def _servers_and_login(settings: Settings) -> tuple[list[str], dict[str, Any]]:
    """nats-py would send a URL's credentials without decoding their escapes."""
    texts = re.split(r",\s*(?=(?:nats|tls|wss?)://)", settings.nats_url or "")
    urls = [BrokerUrl.parse(text, "--nats-url") for text in texts]
    servers = [f"{url.scheme or 'nats'}://{host}{url.path}" for url in urls for host in url.hosts]
    if not servers:
        raise StartupError("--nats-url names no server")
    logins = {(url.username, url.password) for url in urls if url.username or url.password}
    if len(logins) > 1:
        raise StartupError("--nats-url: its servers must all take the same credentials")
    username, password = logins.pop() if logins else (None, None)
    if password := settings.nats_password or password:
        return servers, {"user": username or "", "password": password}
    return servers, {"token": username}


async def _best_effort(sending: Awaitable[None]) -> None:
    with suppress(OSError, nats.errors.Error):
        async with asyncio.timeout(_SEND_SECONDS):
            await sending
