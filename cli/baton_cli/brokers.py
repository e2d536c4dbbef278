"""Private NATS and Redis servers on loopback, for a mesh that was not given any."""

import asyncio
import shutil
from contextlib import AsyncExitStack

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.process import Child
from baton_core.tasks import first_of

_ARGUMENTS = {
    "nats": ["--addr", LOOPBACK],
    "redis": ["--bind", LOOPBACK, "--save", "", "--hz", "2"],
}


def find_broker(scheme: str) -> str | None:
    # Debian puts nats-server in /usr/sbin, which an ordinary user's PATH lacks.
    return shutil.which(f"{scheme}-server") or shutil.which(f"{scheme}-server", path="/usr/sbin")


async def start_broker(scheme: str, stack: AsyncExitStack) -> str | None:
    """The URL of a new server that stops with the stack, or None if it is not installed."""
    if (path := find_broker(scheme)) is None:
        return None
    port = free_port()
    server = Child(path, [path, *_ARGUMENTS[scheme], "--port", str(port)], {}, quiet=True)
    stack.push_async_callback(server.stop)
    if cause := await first_of(server.wait(), _until_listening(port)):
        raise StartupError(f"{path} did not start ({cause}); --embedded runs without it")
    return f"{scheme}://{LOOPBACK}:{port}"


async def _until_listening(port: int) -> None:
    while True:
        try:
            _, writer = await asyncio.open_connection(LOOPBACK, port)
        except ConnectionRefusedError:
            await asyncio.sleep(0.01)
        else:
            return writer.close()
