"""One POST from its first byte to its last: limits, errors, streaming, and a client that leaves."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_core.tasks import first_of
from baton_gateway import limits
from baton_gateway.dialects.base import Body, Frames, Stream
from baton_gateway.errors import Failure, TooLargeError, describe
from baton_gateway.gateway import Gateway

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


class Exchange(Response):
    """A response that does all of its request's work, so that a disconnect can cancel any of it."""

    def __init__(self, gateway: Gateway, body: type[Body]) -> None:
        super().__init__()
        self._gateway = gateway
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            content = await _read_body(request)
        except TooLargeError as error:
            return await self._refusal(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await first_of(self._answer(content, request, send), _wait_for_disconnect(receive))

    async def _answer(self, content: bytes, request: Request, send: Send) -> None:
        try:
            body = await asyncio.to_thread(self._body.parse, content)
            answer = await body.answer(self._gateway, request.headers.get("x-session-id"))
            if isinstance(answer, Stream):
                return await self._stream(answer, send)
            response = json_response(answer)
        except Exception as error:
            response = self._refusal(error)
        return await response(request.scope, request.receive, send)

    async def _stream(self, stream: Stream, send: Send) -> None:
        async with aclosing(stream.frames) as frames:
            # Until the first frames are in hand, a failure can still have its own HTTP status.
            first = await anext(frames)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                await _send_frames(first, send)
                async for batch in frames:
                    await _send_frames(batch, send)
            except Exception as error:
                await _send_frames(stream.failure(self._describe(error)), send)
        await send({"type": "http.response.body", "body": stream.terminator})

    def _refusal(self, error: Exception) -> Response:
        failure = self._describe(error)
        return json_response(self._body.error_body(failure), failure.status)

    def _describe(self, error: Exception) -> Failure:
        failure = describe(error)
        return replace(failure, field=self._body.field_names.get(failure.field, failure.field))


async def _send_frames(frames: Frames, send: Send) -> None:
    """As server-sent events, in one write. A frame's type, if it has one, names the event."""
    parts = []
    for frame in frames:
        if "type" in frame:
            parts.append(b"event: %b\n" % frame["type"].encode())
        parts.append(b"data: %b\n\n" % _encode(frame))
    if parts:
        await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})


async def _read_body(request: Request) -> bytes:
    too_large = TooLargeError(f"The request body is above the limit of {limits.BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limits.BODY_BYTES:
            raise too_large
    return bytes(content)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
