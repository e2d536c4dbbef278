"""The options of `baton plan`, and its exit status."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from baton_cli.plan.units import DEVICE_MIB, bytes_per_second, device_bytes
from baton_core.checkpoint import locate
from baton_core.settings import Settings


def plan(
    settings: Settings,
    device: Annotated[
        str, typer.Option(help=f"{', '.join(DEVICE_MIB)}, or a device's memory such as 48GiB.")
    ] = "H200",
    gpus_per_node: Annotated[int, typer.Option(min=1, help="Devices in each node.")] = 8,
    prompt_tokens: Annotated[int, typer.Option(min=2, help="Prompt size for the hand-off.")] = 8192,
    request_tokens: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="Prompt and reply of each request that runs at once. Default: --prompt-tokens.",
        ),
    ] = None,
    bandwidth: Annotated[
        str, typer.Option(help="Between the two workers of a hand-off, such as 50GB/s.")
    ] = "400Gb/s",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each rank's memory, the requests that fit, and the layouts to use if none do."""
    from baton_cli.plan.advice import advise
    from baton_cli.plan.planner import Hardware, Planner, Workload
    from baton_cli.plan.report import describe

    hardware = Hardware(device, device_bytes(device), gpus_per_node, bytes_per_second(bandwidth))
    workload = Workload(prompt_tokens, request_tokens or prompt_tokens)
    path = Path(settings.model_path)
    folder = (
        path.parent if path.name == "config.json" else locate(settings.model_path, weights=False)
    )
    planner = Planner(folder, hardware, workload)
    plans = advise(planner, settings)
    if as_json:
        print(json.dumps([asdict(worker) for worker in plans], indent=2))
    else:
        print(describe(plans, settings, hardware, workload))
    if any(worker.problem for worker in plans):
        raise typer.Exit(1)
