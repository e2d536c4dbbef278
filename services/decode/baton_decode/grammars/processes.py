"""The worker's end of a grammar process, which it ends if a command takes too long.

Limits are in CPU time, so that a busy machine fails no grammar.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import psutil
from msgspec import msgpack

from baton_core.errors import RequestError
from baton_decode.grammars.constraint import refusal
from baton_decode.grammars.messages import Command, Fork, Reply
from baton_decode.grammars.server import COMPILING_BYTES, MATCHING_BYTES, STACK_BYTES

_STALL_SECONDS = 5  # of waiting on the event loop, for a process that is stopped
_START_SECONDS = 60  # of waiting off it; the server may still be indexing the vocabulary
_CHECK_SECONDS = 0.01


class OverrunError(Exception):
    """A command took more CPU time than it was given."""


class GrammarProcess:
    def __init__(self, connection: Connection) -> None:
        self.cpu_seconds = 0.0  # when it was last seen
        self._connection = connection
        self._process: psutil.Process | None = None
        self._forking = asyncio.Lock()

    @property
    def resident_bytes(self) -> int:
        """With the pages that it shares."""
        with suppress(psutil.NoSuchProcess):
            return self._process.memory_info().rss if self._process else 0
        return 0

    @property
    def is_alive(self) -> bool:
        """Between commands, a process has nothing to say but that it has gone."""
        return not (self._connection.closed or self._connection.poll())

    async def fork(self) -> "GrammarProcess":
        async with self._forking:  # or a crowd would fill the socket, and block the event loop
            ours, theirs = Pipe()
            child = GrammarProcess(ours)
            with child._closing_on_failure():
                with theirs:
                    self._connection.send_bytes(msgpack.encode(Fork()))
                    send_handle(self._connection, theirs.fileno(), None)
                child._process = psutil.Process((await child._reply_async(0)).pid)
            return child

    def call(self, command: Command, cpu_seconds: float) -> Reply:
        with self._closing_on_failure():
            self._connection.send_bytes(msgpack.encode(command))
            cpu_limit = self.cpu_seconds + cpu_seconds
            deadline = time.monotonic() + _STALL_SECONDS
            while not self._connection.poll(_CHECK_SECONDS):
                self._check(cpu_limit, deadline)
            return self._read()

    async def call_async(self, command: Command, cpu_seconds: float) -> Reply:
        with self._closing_on_failure():
            self._connection.send_bytes(msgpack.encode(command))
            return await self._reply_async(cpu_seconds)

    def close(self) -> None:
        self._connection.close()
        if self._process:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()

    async def _reply_async(self, cpu_seconds: float) -> Reply:
        loop, socket = asyncio.get_running_loop(), self._connection.fileno()
        cpu_limit = self.cpu_seconds + cpu_seconds
        deadline = time.monotonic() + _START_SECONDS
        while not self._connection.poll():
            self._check(cpu_limit, deadline)
            is_ready = asyncio.Event()
            loop.add_reader(socket, is_ready.set)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(is_ready.wait(), _CHECK_SECONDS)
            finally:
                loop.remove_reader(socket)
                os.set_blocking(socket, True)  # uvloop leaves it otherwise
        return self._read()

    def _check(self, cpu_limit: float, deadline: float) -> None:
        if self._process:
            times = self._process.cpu_times()
            self.cpu_seconds = times.user + times.system
        if self.cpu_seconds > cpu_limit:
            raise OverrunError
        if time.monotonic() > deadline:
            raise refusal("the process that runs its grammar has stopped answering.")

    def _read(self) -> Reply:
        reply = msgpack.decode(self._connection.recv_bytes(), type=Reply)
        self.cpu_seconds = reply.cpu_seconds
        if reply.error is not None:
            raise RequestError(reply.error)
        return reply

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Also when the caller is cancelled, which is how work stops when a client leaves."""
        try:
            yield
        except (EOFError, OSError, psutil.NoSuchProcess):
            self.close()
            raise refusal(
                f"its grammar crashed, most likely at the limit of {STACK_BYTES >> 20} MiB of "
                f"stack, {COMPILING_BYTES >> 20} MiB of memory to compile, or "
                f"{MATCHING_BYTES >> 20} MiB to run."
            ) from None
        except BaseException:
            self.close()
            raise
