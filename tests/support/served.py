"""A whole mesh behind HTTP, and the commands that talk to it, all inside the test's process."""

import io
import json
import os
import sys
from contextlib import asynccontextmanager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from anyio.from_thread import start_blocking_portal

from baton_cli.main import app
from baton_core.errors import StartupError
from tests.gateway.harness import MODEL, gateway
from tests.support.workers import Pair, workers


@dataclass
class Served:
    url: str
    pair: Pair


@contextmanager
def in_background(context):
    """Enters an asynchronous context on another thread, since a command runs a loop of its own."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(context) as value:
        yield value


def served(model, **flags):
    """Takes what `workers` takes."""

    @asynccontextmanager
    async def mesh():
        async with (
            workers(model, served_model_name=MODEL, **flags) as pair,
            gateway(*pair.workers, model_path=str(model)) as client,
        ):
            yield Served(str(client.base_url), pair)

    return in_background(mesh())


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def baton(*arguments, stdin="", env=None):
    """As `main` would run it, which cannot be called here because it ends the process."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch.object(sys, "stdin", io.StringIO(stdin)),
        patch.dict(os.environ, env or {}),
        pytest.raises((SystemExit, StartupError)) as ending,
    ):
        app(list(map(str, arguments)), prog_name="baton")
    if isinstance(ending.value, StartupError):
        return Ran(1, out.getvalue(), f"{err.getvalue()}baton: error: {ending.value}\n")
    return Ran(ending.value.code or 0, out.getvalue(), err.getvalue())
