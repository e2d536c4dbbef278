"""The `baton` command. Each subcommand imports what it runs only when it runs."""

import importlib
import os

import typer

from baton_cli.bench.command import bench
from baton_cli.chat.command import chat
from baton_cli.client.streams import tolerate_any_locale
from baton_cli.doctor import doctor
from baton_cli.evaluation.command import evaluate
from baton_cli.formats import parse, render
from baton_cli.kernels import kernels
from baton_cli.options import with_settings
from baton_cli.plan import plan
from baton_cli.status import status
from baton_cli.verify.command import verify
from baton_core.errors import StartupError
from baton_core.process import Drain, exit_with, run_until_signalled
from baton_core.settings import Settings

app = typer.Typer(
    help="Serve DeepSeek-V3.2 with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)


@app.command()
@with_settings
def serve(settings: Settings) -> None:
    """Run the whole mesh on this machine: a gateway, prefill workers and decode workers."""
    _run("baton", "baton_cli.launcher", settings)


@app.command()
@with_settings
def gateway(settings: Settings) -> None:
    """Run one gateway."""
    _run("gateway", "baton_gateway.service", settings)


@app.command()
@with_settings
def prefill(settings: Settings) -> None:
    """Run one prefill worker."""
    _run("prefill", "baton_prefill.service", settings)


@app.command()
@with_settings
def decode(settings: Settings) -> None:
    """Run one decode worker."""
    _run("decode", "baton_decode.service", settings)


app.command()(with_settings(plan))
app.command()(with_settings(doctor, needs_model=False))
app.command()(render)
app.command()(parse)
app.command()(kernels)
app.command()(status)
app.command()(verify)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(chat)


def _run(name: str, module: str, settings: Settings) -> None:
    async def service(drain: Drain) -> None:
        await importlib.import_module(module).serve(settings, drain)

    run_until_signalled(name, settings, service)


def main() -> None:
    # These two log every lost connection, which Baton reports in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    tolerate_any_locale()
    try:
        app(prog_name="baton")
    except StartupError as error:
        exit_with(str(error))
