"""One POST from its first byte to its last: limits, errors, streaming, and a client that leaves."""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_core.tasks import first_of
from baton_gateway.dialects.base import Body, Frames, Generating, Stream
from baton_gateway.errors import Failure
from baton_gateway.gateway import Gateway
from baton_gateway.request_context import RequestContext
from baton_gateway.uploads import Upload

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def failure_response(failure: Failure, dialect: type[Body] = Body) -> Response:
    response = json_response(dialect.error_body(failure), failure.status)
    response.headers.update(failure.headers)
    return response


@contextmanager
def open_request(gateway: Gateway, route: str, request: Request) -> Iterator[RequestContext]:
    with gateway.open_request(route, request.headers, request["tenant"]) as context:
        request.scope["reply_headers"] = context.reply_headers
        yield context


@contextmanager
def recorded(gateway: Gateway, route: str, request: Request) -> Iterator[RequestContext]:
    """Gives a log line to a request that FastAPI answers."""
    with open_request(gateway, route, request) as context:
        try:
            yield context
        except Exception as error:
            context.fail(error)
            raise
        context.status = HTTPStatus.OK


class RouteHandler:
    """The ASGI app of one route. It does all the work, so that a disconnect can cancel any."""

    def __init__(self, gateway: Gateway, body: type[Body]) -> None:
        self._gateway = gateway
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway.pause_if_overloaded(scope["tenant"])
        request = Request(scope, receive)
        gateway = self._gateway
        with (
            open_request(gateway, scope["path"], request) as context,
            gateway.uploads.open(context.tenant.id) as upload,
        ):
            context.session = _as_utf8(request.headers.get("x-session-id", ""))
            try:
                await gateway.uploads.read(request, upload)
                context.size = upload.size
                context.body = upload.content() if gateway.settings.log_requests else None
                if issubclass(self._body, Generating):
                    await gateway.admit(context)
            except ClientDisconnect:
                return None
            except Exception as error:
                return await self._refusal(error, context)(scope, receive, send)
            answering = self._answer(upload, request, context, send)
            return await first_of(answering, _wait_for_disconnect(receive))

    async def _answer(
        self, upload: Upload, request: Request, context: RequestContext, send: Send
    ) -> None:
        try:
            async with context.interruptible():
                body = await context.offload(self._parse, upload)
                self._gateway.uploads.release(upload)
                if isinstance(body, Generating):
                    body.introduce(self._gateway, context)
                answer = await body.answer(self._gateway, context)
            if isinstance(answer, Stream):
                return await self._stream(answer, context, send)
            response = json_response(answer)
            context.status = HTTPStatus.OK
        except Exception as error:
            response = self._refusal(error, context)
        return await response(request.scope, request.receive, send)

    def _parse(self, upload: Upload) -> Body:
        separator = self._gateway.model.part_separator
        return self._body.parse(upload.content(), part_separator=separator)

    async def _stream(self, stream: Stream, context: RequestContext, send: Send) -> None:
        async with aclosing(stream.frames) as frames:
            # Until the first frames are in hand, a failure can still have its own HTTP status.
            async with context.interruptible():
                first = await anext(frames)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                async with context.interruptible():
                    await _send_frames(first, send)
                    async for batch in frames:
                        await _send_frames(batch, send)
                context.status = HTTPStatus.OK
            except Exception as error:
                await frames.aclose()  # first, since the client may not be reading
                await _send_frames(stream.failure(self._describe(error, context)), send)
        await send({"type": "http.response.body", "body": stream.terminator})

    def _refusal(self, error: Exception, context: RequestContext) -> Response:
        return failure_response(self._describe(error, context), self._body)

    def _describe(self, error: Exception, context: RequestContext) -> Failure:
        failure = context.fail(error)
        return replace(failure, field=self._body.field_names.get(failure.field, failure.field))


async def _send_frames(frames: Frames, send: Send) -> None:
    """As server-sent events, in one write. A frame's type, if it has one, names the event."""
    parts = []
    for frame in frames:
        if "type" in frame:
            parts.append(b"event: %b\n" % frame["type"].encode())
        parts.append(b"data: %b\n\n" % _on_one_line(_encode(frame)))
    if parts:
        await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})


def _on_one_line(encoded: bytes) -> bytes:
    """JSON may hold these as they are, but httpx and `str.splitlines` break a line at them."""
    if encoded.isascii():
        return encoded
    for character in "\x85\u2028\u2029":
        encoded = encoded.replace(character.encode(), b"\\u%04x" % ord(character))
    return encoded


def _as_utf8(header: str) -> str:
    """Starlette reads headers as Latin-1, but a session has the same name in a path or a body."""
    with suppress(UnicodeDecodeError):
        return header.encode("latin-1").decode()
    return header


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
