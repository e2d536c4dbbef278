"""uvicorn, with the limits on a connection that it lacks."""

import asyncio
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from baton_gateway import limits
from baton_gateway.api.route_handler import failure_response
from baton_gateway.errors import Failure, StalledError, describe
from baton_gateway.request_context import id_header, new_id

_LINGER_SECONDS = 5


class HttpServer(uvicorn.Server):
    serving: asyncio.Task[None]

    @property
    def has_unsent_bytes(self) -> bool:
        connections = self.server_state.connections
        return any(connection.transport.get_write_buffer_size() for connection in connections)

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # signals are the command's business


class _Connection(HttpToolsProtocol):
    """httptools gathers a header in quadratic time, and tells nobody until it has all of it."""

    _head_bytes = 0  # since the last of a body; trailers and chunk extensions count too
    _is_refused = False
    _deadline: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        while data and not (self._is_refused or self.transport.is_closing()):
            room = limits.HEADER_BYTES - self._head_bytes
            if not room:
                message = (
                    f"The request's headers are above the limit of {limits.HEADER_BYTES} bytes."
                )
                self._refuse(Failure(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message))
                return
            piece = data[:room]
            data = data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > limits.PIPELINED_REQUESTS:
                self.transport.abort()  # a reply is under way, so no error can be sent

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._deadline = self.loop.call_later(limits.SILENCE_SECONDS, self._time_out)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._cancel_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def _time_out(self) -> None:
        self._refuse(describe(StalledError("request's headers")))

    def _refuse(self, failure: Failure) -> None:
        self._is_refused = True
        self._cancel_deadline()
        if self.cycle and not self.cycle.response_complete:
            self.transport.abort()  # the application has the connection
            return
        response = failure_response(failure)
        response.headers.update(id_header(new_id()))
        headers = [*response.raw_headers, (b"connection", b"close")]
        head = STATUS_LINE[failure.status] + b"".join(b"%b: %b\r\n" % each for each in headers)
        self.transport.write(head + b"\r\n" + response.body)
        # Closing on a client that is still sending would reset it before it has read this.
        self.transport.write_eof()
        self._deadline = self.loop.call_later(_LINGER_SECONDS, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()


@asynccontextmanager
async def serving_http(app: ASGIApp, listener: socket.socket) -> AsyncIterator[HttpServer]:
    config = uvicorn.Config(
        app,
        http=_Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        # Longer than clients keep an idle connection, so that none sends on one as it closes.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=1,
    )
    server = HttpServer(config)
    server.serving = asyncio.create_task(server.serve([listener]))
    try:
        yield server
    finally:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # its request ends as if the client had left
        await server.serving
