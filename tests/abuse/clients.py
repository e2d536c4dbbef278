"""Clients that send a costly request, and may leave before its answer."""

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass

import grpc

from baton_core.network import LOOPBACK

_MESSAGE = re.compile(rb'"message":"((?:[^"\\]|\\.)*)')
_SERVER_ERROR = re.compile(rb'data: .*"(?:type|code)":"(?:server|api)_error"')
_GRPC_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


@dataclass
class Outcome:
    status: int | None = None  # None if the client left before it had one
    message: str = ""
    seconds: float = 0
    size: int = 0

    def read(self, piece):
        """Replies run to hundreds of megabytes, so they are counted and not kept."""
        self.size += len(piece)
        if self.status == 200 and _SERVER_ERROR.search(piece[-1000:]):
            self.status = 500
        if self.status != 200 and (found := _MESSAGE.search(piece)):
            self.message = found[1].decode(errors="replace")[:300]


@dataclass
class Load:
    """Several clients that each send the same thing."""

    name: str
    send: object  # a coroutine function of the mesh and an `Outcome`
    clients: int = 1
    patience: float = 120  # seconds, after which they leave
    is_known: bool = True  # and so must be refused at once, if at all

    async def run(self, mesh):
        return await asyncio.gather(*(self._run_one(mesh) for _ in range(self.clients)))

    async def _run_one(self, mesh):
        outcome = Outcome()
        started = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.patience):
                await self.send(mesh, outcome)
        outcome.seconds = time.monotonic() - started
        return outcome


def post(path, body):
    content = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()

    async def send(mesh, outcome):
        async with mesh.http.stream("POST", path, content=content) as reply:
            outcome.status = reply.status_code
            async for piece in reply.aiter_raw():
                outcome.read(piece)

    return send


def raw(start, megabytes):
    """`start`, and then so many megabytes of one letter."""

    async def send(mesh, outcome):
        reader, writer = await asyncio.open_connection(LOOPBACK, mesh.http.base_url.port)
        try:
            writer.write(start)
            for _ in range(megabytes):
                writer.write(b"a" * 10**6)
                await writer.drain()
            reply = await reader.readuntil(b"}}")
            outcome.status = int(reply.split()[1])
            outcome.read(reply)
        finally:
            writer.transport.abort()

    return send


def call(request):
    content = request.SerializeToString()

    async def send(mesh, outcome):
        options = [("grpc.max_receive_message_length", -1)]
        async with grpc.aio.insecure_channel(f"{LOOPBACK}:{mesh.grpc_port}", options) as channel:
            try:
                async for response in channel.unary_stream("/baton.v1.Gateway/Generate")(content):
                    outcome.status = 200
                    outcome.size += len(response)
            except grpc.aio.AioRpcError as error:
                outcome.status = _GRPC_STATUSES.get(error.code(), 500)
                outcome.message = error.details()[:300]

    return send
