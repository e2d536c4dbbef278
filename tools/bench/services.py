"""The `baton` command as processes to be measured."""

import asyncio
import json
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from baton_cli.client.health import is_healthy
from baton_cli.client.server import Server
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port, split_address


@asynccontextmanager
async def serving(
    *arguments: object, key: str | None = None
) -> AsyncIterator[tuple[Server, psutil.Process]]:
    """`baton serve ...` or `baton gateway ...`, once it is healthy."""
    port = free_port()
    flags = [*map(str, arguments), "--port", str(port), "--log-level", "error"]
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "baton_cli", *flags)
    try:
        while not await is_healthy(LOOPBACK, port):
            if process.returncode is not None:
                raise StartupError(f"baton {arguments[0]} exited with {process.returncode}")
            await asyncio.sleep(0.1)
        async with Server(
            f"http://{LOOPBACK}:{port}", key, None, timeout=1800, retries=0
        ) as server:
            yield server, psutil.Process(process.pid)
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGINT)
        await process.wait()


def address_of(server: Server) -> tuple[str, int]:
    return split_address(server.url.removeprefix("http://"))


def raw_post(path: str, body: object) -> bytes:
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: baton\r\ncontent-length: {len(content)}"
    return f"{head}\r\n\r\n{content}".encode()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def shared_once_bytes(process: psutil.Process) -> int:
    """The memory of a process and its descendants, counting shared pages once."""
    family = [process, *process.children(recursive=True)]
    return sum(member.memory_full_info().pss for member in family)
