"""A process that another starts, which cannot outlive it and tells it why it ended."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from baton_core.process import LAST_WORDS

_STOP_SECONDS = 5


class Child:
    """Start it from the main thread: Linux ties a child to the thread that made it."""

    def __init__(
        self, name: str, command: list[str], environment: Mapping[str, str], *, quiet: bool = False
    ) -> None:
        self.name = name
        reader, writer = os.pipe()
        wrapper = [sys.executable, "-IS", str(Path(__file__).with_name("die_with_parent.py"))]
        self._process = subprocess.Popen(
            [*wrapper, str(os.getpid()), *command],
            env={**os.environ, **environment, LAST_WORDS: str(writer)},
            pass_fds=[writer],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if quiet else None,
            stderr=subprocess.DEVNULL if quiet else None,
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops all in order
        )
        os.close(writer)
        self._ended = asyncio.create_task(self._listen(reader))

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def running(self) -> bool:
        return not self._ended.done()

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    async def wait(self) -> str:
        """Why the process ended."""
        return await asyncio.shield(self._ended)

    async def drain(self, seconds: float) -> None:
        self._process.terminate()
        await asyncio.wait([self._ended], timeout=seconds + _STOP_SECONDS)

    async def stop(self, hint: signal.Signals = signal.SIGTERM) -> None:
        self._process.send_signal(hint)
        self._process.send_signal(signal.SIGCONT)  # a frozen process cannot take the hint
        await asyncio.wait([self._ended], timeout=_STOP_SECONDS)
        self._process.kill()
        await self.wait()

    async def _listen(self, reader: int) -> str:
        stream = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(stream), os.fdopen(reader, "rb")
        )
        last_words = (await stream.read()).decode()  # the pipe closes with the process
        while (code := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if code < 0:
            return f"killed by {signal.Signals(-code).name}"
        return last_words or f"exited with status {code}"
