"""The options of `baton plan`, and its exit status."""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from baton_cli.checkpoints import model_folder
from baton_cli.flags import CommandLine
from baton_cli.nodes import only_worker
from baton_cli.placement import colocated, describe_colocation
from baton_cli.plan.units import DEVICE_MIB, bytes_per_second, device_bytes


def plan(
    line: CommandLine,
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
    from baton_cli.plan.checks import check_start
    from baton_cli.plan.planner import Hardware, Planner, Workload
    from baton_cli.plan.report import describe

    hardware = Hardware(device, device_bytes(device), gpus_per_node, bytes_per_second(bandwidth))
    workload = Workload(prompt_tokens, request_tokens or prompt_tokens)
    settings = only_worker(line.settings, line.role)
    notices = [*line.notices, *settings.notices(on_gpu=True)]
    folder = model_folder(settings.model_path)
    planner = Planner(folder, hardware, workload)

    # Unless it is told how many nodes there are, a plan takes as many as separate workers need.
    alone = colocated(settings, gpus_per_node)
    if alone and settings.nnodes > 1:
        notices.append(describe_colocation(settings, gpus_per_node))
        settings = alone
        alone = None
    plans = advise(planner, settings, line.implied)
    if alone:
        plans[-1] = replace(plans[-1], colocated=planner.plan_colocated(alone))
    check_start(settings, folder, with_gateway=line.role is None)

    for notice in notices:
        print(f"baton: {notice}", file=sys.stderr)
    if as_json:
        print(json.dumps([asdict(worker) for worker in plans], indent=2))
    else:
        print(describe(plans, settings, hardware, workload))
    if any(worker.problem for worker in plans):
        raise typer.Exit(1)
