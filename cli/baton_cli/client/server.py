"""An OpenAI-compatible server, with each of its failures told in one line."""

import asyncio
import json
import os
import textwrap
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from itertools import count
from typing import Any, Self

import aiohttp
from yarl import URL

from baton_cli.client.reply import Json, Reply
from baton_core.errors import StartupError

_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_CONNECT_SECONDS = 15
_LONGEST_PAUSE = 60
_LONGEST_LINE = 1 << 26  # one event may score a whole prompt
_NAME_STOP_STRINGS = ("baton", "sglang", "vllm")  # as they fill in a model's `owned_by`


class Inaccessible(StartupError):
    """No request can succeed: the server cannot be reached, or refuses the key."""


class ServerError(StartupError):
    """One request failed."""


class Refusal(ServerError):
    """The server does not offer what a request asked for."""


class Overloaded(ServerError):
    """The server had no room for a request."""


class Server:
    def __init__(
        self, url: str, api_key: str | None, model: str | None, timeout: float, retries: int = 5
    ) -> None:
        """A request is sent again, up to `retries` times, while the server says that it is busy."""
        self._root = _root_of(url)
        self.url = str(self._root.with_user(None)).rstrip("/")
        self.model = model or ""
        self.context_length: int | None = None
        self.names_stop_strings = False
        self._timeout = timeout
        self._retries = retries
        # The server's own BATON_API_KEY may hold several keys, of which any will do.
        keys = (api_key or "").split()
        self._headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        if self._headers and self._root.user:
            raise StartupError(f"{self.url} has both an API key and a password in its URL")

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            headers=self._headers,
            # Servers drop idle connections after 5 s, and a request sent just then is lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=self._timeout),
            read_bufsize=_LONGEST_LINE,
        )
        try:
            await self._find_model()
        except BaseException:
            await self._http.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def call(self, path: str, body: Json | None = None) -> Any:
        """A GET, or with a body a POST."""
        async with self._request(path, body) as response:
            return json.loads(await response.read())

    async def generate(
        self,
        body: Json,
        *,
        session: str | None = None,
        on_chunk: Callable[[Reply], None] = lambda _: None,
    ) -> Reply:
        """A chat completion if the body has messages, and otherwise a text completion."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self.model, **body}
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        reply = Reply()
        async with self._request(path, body, session) as response:
            async for chunk in _chunks(response):
                if chunk.get("error"):
                    raise ServerError(f"{self.url}{path} failed: {_message(json.dumps(chunk))}")
                reply.add(chunk)
                on_chunk(reply)
        if reply.finish_reason is None:
            raise ServerError(f"{self.url}{path} ended its reply without a finish reason")
        return reply

    async def _find_model(self) -> None:
        with suppress(Refusal):
            async with self._request("/v1/models") as response:
                for entry in json.loads(await response.read())["data"]:
                    if self.model in ("", entry["id"]):
                        self.model = entry["id"]
                        self.context_length = entry.get("max_model_len")
                        self.names_stop_strings = entry.get("owned_by") in _NAME_STOP_STRINGS
        if not self.model:
            raise Inaccessible(f"{self.url}/v1/models lists no model; check --url, or give --model")

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None = None, session: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response. Also explains what goes wrong while the caller reads it."""
        where = self.url + path
        try:
            async with await self._send(path, body, session) as response:
                if not response.ok:
                    raise _failure(where, response.status, await response.text(errors="replace"))
                yield response
        except aiohttp.ClientConnectorError as error:
            raise Inaccessible(f"cannot reach {self.url}: {_cause(error)}") from None
        except aiohttp.ConnectionTimeoutError:
            raise Inaccessible(f"cannot reach {self.url}: the connection timed out") from None
        except TimeoutError:
            raise ServerError(f"{where} was silent for {self._timeout:g} s (--timeout)") from None
        except aiohttp.ClientError as error:
            raise ServerError(f"{where} broke off: {_message(str(error))}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refusal(f"{where} does not answer as OpenAI's API does: {error}") from None

    async def _send(
        self, path: str, body: Json | None, session: str | None
    ) -> aiohttp.ClientResponse:
        method = "GET" if body is None else "POST"
        url = self._root / path.lstrip("/")
        headers = {"x-session-id": session} if session else {}
        for attempt in count():
            response = await self._http.request(method, url, json=body, headers=headers)
            if response.status not in _BUSY or attempt == self._retries:
                break
            response.release()
            asked = response.headers.get("Retry-After", "")
            await asyncio.sleep(
                min(int(asked) if asked.isdecimal() else 2**attempt, _LONGEST_PAUSE)
            )
        return response


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    if response.content_type != "text/event-stream":
        yield json.loads(await response.read())
        return
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name == b"data" and data.strip() not in (b"", b"[DONE]"):
            yield json.loads(data)


def _root_of(url: str) -> URL:
    with suppress(ValueError):
        root = URL(url if "://" in url else f"http://{url}")
        if root.scheme in ("http", "https") and root.host:
            return root.with_path(root.path.rstrip("/").removesuffix("/v1"))
    raise StartupError(f"{url} is not the address of an HTTP server")


def _failure(where: str, status: int, body: str) -> StartupError:
    message = f"{where} answered {status}: {_message(body)}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return Inaccessible(f"{message} (check --api-key or BATON_API_KEY)")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return Overloaded(message)
    is_refusal = status < HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.NOT_IMPLEMENTED
    return (
        Refusal(message)
        if is_refusal and status != HTTPStatus.REQUEST_TIMEOUT
        else ServerError(message)
    )


def _message(body: str) -> str:
    """OpenAI nests the message under `error`, and SGLang does not."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        content = json.loads(body)
        body = str(content.get("error", content)["message"])
    printable = "".join(character if character.isprintable() else " " for character in body[:2000])
    return textwrap.shorten(printable, 300)


def _cause(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ClientConnectorDNSError):
        return str(error.os_error)
    return os.strerror(error.errno) if error.errno else str(error.os_error)
