"""The flags of `baton verify`."""

import asyncio
import random
import re
from pathlib import Path
from typing import Annotated

import typer

from baton_cli.client import options
from baton_core.errors import StartupError


def verify(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    model: options.Model = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Also compare with transformers on this unquantised checkpoint."
        ),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Save this server's answers, for a later --against.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE|URL", help="Also compare with a recording or another server."),
    ] = None,
    against_api_key: Annotated[
        str | None, typer.Option(envvar="BATON_AGAINST_API_KEY", help="That other server's key.")
    ] = None,
    max_length: Annotated[int, typer.Option(min=16, help="Most tokens in a prompt.")] = 16384,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The gap in log-probability to allow. Default: by the dtype."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the prompts. Default: a fresh one.")] = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Test a running server, and name the part at fault. Exits with 1 if there is one."""
    from baton_cli.client.files import check_writable, import_extra
    from baton_cli.client.server import Server
    from baton_cli.client.terminal import note, show
    from baton_cli.verify.checks.recorded import Recording
    from baton_cli.verify.findings import Unchecked, VerifyReport
    from baton_cli.verify.probe import Limits, Probe
    from baton_cli.verify.suite import CHECKS, run_checks

    say = note if as_json else show
    limits = Limits(random.getrandbits(32) if seed is None else seed, max_length, tolerance)
    if record:
        check_writable(record)

    async def trusted_answers(source: str, probe: Probe) -> Recording:
        if not re.match(r"https?://|[^/]+:\d+(/|$)", source):
            return Recording.read(Path(source))
        async with Server(source, against_api_key, None, timeout) as other:
            say(f"Asking {other.model} at {other.url} first.")
            return await Recording.of(await Probe.of(other, limits), probe)

    async def run_suite() -> VerifyReport:
        async with Server(url, api_key, model, timeout) as server:
            probe = await Probe.of(server, limits)
            checks = dict(CHECKS)
            say(f"{server.model} at {server.url}\n{probe.deployment}")
            baselines = {}
            if against:
                baselines["trusted"] = await trusted_answers(against, probe)
            if reference:
                oracle = import_extra(
                    "baton_cli.verify.checks.reference", "reference", "--reference"
                )
                original = oracle.Reference(reference)
                baselines["reference"] = original
            for name, baseline in baselines.items():
                checks[f"{name} prompts"] = baseline.check_prompts
                checks[f"{name} scores"] = baseline.check_scores
            if reference:
                checks["reference KL"] = original.check_divergence
            say("")
            report = await run_checks(probe, checks, lambda finding: say(str(finding)))
            show(report.as_json(indent=2) if as_json else report.conclusion())
            if record:
                (await Recording.of(probe, probe)).save(record)
                note(f"Its answers are in {record}.")
            return report

    try:
        raise typer.Exit(0 if asyncio.run(run_suite()).passed else 1)
    except Unchecked as reason:
        raise StartupError(f"no answers could be recorded: {reason}") from None
