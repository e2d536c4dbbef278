"""Private NATS and Redis servers on loopback, for a mesh that was not given any."""

import asyncio
import secrets
import shutil
from contextlib import AsyncExitStack
from tempfile import NamedTemporaryFile

from baton_cli.supervision import Supervised
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port, until_listening
from baton_core.tasks import cancel, first_of

_ARGUMENTS = {
    "nats": ["--addr", LOOPBACK],
    "redis": [
        *("--bind", LOOPBACK, "--save", "", "--hz", "2"),
        *("--maxmemory", "512mb", "--maxmemory-policy", "allkeys-lru"),
    ],
}
_PASSWORD_SETTING = {
    "nats": 'authorization {{ user: default, password: "{}" }}',
    "redis": "requirepass {}",
}


def find_broker(scheme: str) -> str | None:
    # Debian puts nats-server in /usr/sbin, which an ordinary user's PATH lacks.
    return shutil.which(f"{scheme}-server") or shutil.which(f"{scheme}-server", path="/usr/sbin")


async def start_broker(scheme: str, stack: AsyncExitStack, *, guarded: bool) -> str | None:
    """The URL of a new server that stops with the stack, or None if it is not installed."""
    if (path := find_broker(scheme)) is None:
        return None
    port = free_port()
    password = secrets.token_hex(16) if guarded else ""
    command = [path, *_ARGUMENTS[scheme], "--port", str(port)]
    if password:  # in a file, since any user can read a command line
        file = stack.enter_context(NamedTemporaryFile("w", suffix=".conf"))  # noqa: SIM115
        print(_PASSWORD_SETTING[scheme].format(password), file=file, flush=True)
        command[1:1] = ["--config", file.name] if scheme == "nats" else [file.name]
    server = Supervised(path, command, {}, quiet=True)
    stack.push_async_callback(server.stop)
    if cause := await first_of(server.child.wait(), until_listening(LOOPBACK, port)):
        raise StartupError(f"{path} did not start ({cause}); --embedded runs without it")
    stack.push_async_callback(cancel, [asyncio.create_task(server.keep_running())])
    return f"{scheme}://{f'default:{password}@' if password else ''}{LOOPBACK}:{port}"
