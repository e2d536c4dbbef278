"""The `baton` command. Each subcommand imports what it runs only when it runs."""

import importlib
import logging
import os
import sys
from typing import Annotated

import typer

from baton_cli.bench.command import bench
from baton_cli.chat.command import chat
from baton_cli.client.streams import tolerate_any_locale
from baton_cli.doctor import doctor
from baton_cli.evaluation.command import evaluate
from baton_cli.flags import CommandLine, CommandLineError
from baton_cli.flags.variables import variable_warnings
from baton_cli.formats import parse, render
from baton_cli.kernels import kernels
from baton_cli.options import add_command
from baton_cli.plan import plan
from baton_cli.status import status
from baton_cli.verify.command import verify
from baton_core import __version__
from baton_core.errors import StartupError
from baton_core.process import Drain, exit_with, is_child, run_until_signalled

log = logging.getLogger(__name__)

_SERVICES = {
    "baton": "baton_cli.launcher",
    "gateway": "baton_gateway.service",
    "prefill": "baton_prefill.service",
    "decode": "baton_decode.service",
}

app = typer.Typer(
    help="Serve DeepSeek-V3.2 with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"baton {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    if not is_child():  # whose parent has warned already
        for warning in variable_warnings(os.environ):
            print(f"baton: warning: {warning}", file=sys.stderr)


def serve(line: CommandLine) -> None:
    """Run the whole mesh on this machine: a gateway, prefill workers and decode workers."""
    _run(line.role or "baton", line)


def gateway(line: CommandLine) -> None:
    """Run one gateway."""
    _run("gateway", line)


def prefill(line: CommandLine) -> None:
    """Run one prefill worker."""
    _run("prefill", line)


def decode(line: CommandLine) -> None:
    """Run one decode worker."""
    _run("decode", line)


for command in (serve, gateway, prefill, decode, plan, doctor):
    add_command(app, command)
app.command()(render)
app.command()(parse)
app.command()(kernels)
app.command()(status)
app.command()(verify)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(chat)


def _run(name: str, line: CommandLine) -> None:
    async def service(drain: Drain) -> None:
        for notice in line.notices:
            log.info("%s", notice)
        await importlib.import_module(_SERVICES[name]).serve(line.settings, drain)

    run_until_signalled(name, line.settings, service)


def main() -> None:
    # These two log every lost connection, which Baton reports in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    tolerate_any_locale()
    try:
        app(prog_name="baton")
    except CommandLineError as error:
        for problem in error.problems[:-1]:
            print(f"baton: error: {problem}", file=sys.stderr)
        exit_with(error.problems[-1])
    except StartupError as error:
        exit_with(str(error))
