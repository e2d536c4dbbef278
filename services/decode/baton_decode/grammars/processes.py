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

STALL_SECONDS = 60  # for a process that is stopped; the server may still be indexing the vocabulary
_CHECK_SECONDS = 0.01


class OverrunError(Exception):
    """A command took more CPU time than it was given."""


class GrammarProcess:
    def __init__(self, connection: Connection) -> None:
        self.cpu_seconds = 0.0  # when it was last seen
        self._connection = connection
        self._process: psutil.Process | None = None
        self._watcher: asyncio.AbstractEventLoop | None = None  # while a reply is awaited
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
                child._process = psutil.Process((await child._reply(0)).pid)
            return child

    async def call(self, command: Command, cpu_seconds: float) -> Reply:
        with self._closing_on_failure():
            self._connection.send_bytes(msgpack.encode(command))
            return await self._reply(cpu_seconds)

    def close(self) -> None:
        self._stop_watching()  # first, since the next socket may get the same number
        self._connection.close()
        if self._process:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()

    async def _reply(self, cpu_seconds: float) -> Reply:
        cpu_limit = self.cpu_seconds + cpu_seconds
        deadline = time.monotonic() + STALL_SECONDS
        is_ready = asyncio.Event()
        self._watcher = asyncio.get_running_loop()
        self._watcher.add_reader(self._connection.fileno(), is_ready.set)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await is_ready.wait()
            if is_ready.is_set() or self._connection.poll():
                break
            self._check(cpu_limit, deadline)
        self._stop_watching()
        return self._read()

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.remove_reader(self._connection.fileno())
            os.set_blocking(self._connection.fileno(), True)  # uvloop leaves it otherwise
        self._watcher = None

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
