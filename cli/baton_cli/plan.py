"""`baton plan`: what a model needs of each device, from its config.json alone."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from baton_core.checkpoint import locate
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.settings import Settings

_MIB = 2**20
_GIB = 2**30
# As nvidia-smi reports them.
_DEVICE_MIB = {"H100": 81_559, "H800": 81_559, "H20": 97_871, "H200": 143_771, "B200": 183_359}


@dataclass(frozen=True)
class WorkerPlan:
    role: Role
    workers: int
    ranks: int
    dp_size: int
    cp_size: int
    weight_bytes: int  # these three are for one rank
    cache_bytes: int
    bytes_per_token: int
    tokens: int  # that fit in each data-parallel replica
    context_length: int
    handoff_bytes: int  # that the ranks of one replica receive for a prompt
    problem: str | None


def plan(
    settings: Settings,
    device: Annotated[
        str, typer.Option(help=f"{', '.join(_DEVICE_MIB)}, or a device's memory such as 48GiB.")
    ] = "H200",
    prompt_tokens: Annotated[int, typer.Option(min=2, help="Prompt size for the hand-off.")] = 8192,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each rank's weights and cache, the tokens that fit, and what to change if none do."""
    path = Path(settings.model_path)
    folder = (
        path.parent if path.name == "config.json" else locate(settings.model_path, weights=False)
    )
    memory = _device_bytes(device)
    plans = [
        _plan_worker(folder, settings, role, memory, prompt_tokens)
        for role in dict.fromkeys(settings.roles)
    ]
    if as_json:
        print(json.dumps([asdict(worker) for worker in plans], indent=2))
    else:
        devices = sum(worker.workers * worker.ranks for worker in plans)
        print(f"{settings.model_name} on {devices} × {device} ({memory / _GIB:.1f} GiB each)")
        if settings.prefill_workers:
            print(f"With --prefill-workers 0 it needs {plans[-1].workers * plans[-1].ranks}.")
        for worker in plans:
            print(f"\n{_describe(worker, prompt_tokens, hands_off=len(plans) > 1)}")
    if any(worker.problem for worker in plans):
        raise typer.Exit(1)


def _device_bytes(device: str) -> int:
    if device.upper() in _DEVICE_MIB:
        return _DEVICE_MIB[device.upper()] * _MIB
    if size := re.fullmatch(r"(\d+(?:\.\d+)?) ?G(i?)B", device, re.IGNORECASE):
        return int(float(size[1]) * (_GIB if size[2] else 10**9))
    raise StartupError(f"--device {device}: give {', '.join(_DEVICE_MIB)}, or a size like 48GiB")


def _plan_worker(
    folder: Path, settings: Settings, role: Role, memory: int, prompt_tokens: int
) -> WorkerPlan:
    import torch

    from baton_engine.config.engine_config import EngineConfig
    from baton_engine.config.memory import MemoryBudget
    from baton_kernels import Ops

    config = EngineConfig.read(folder, settings, role, torch.device("cuda"))
    inventory = config.inventory(config.published_layout(), Ops(config.dtype))
    budget = MemoryBudget(config, inventory, memory, dedicated=True).fitted()
    try:
        pages = budget.pages()
        problem = None
    except StartupError as error:
        pages = 0
        problem = str(error)
    tokens = pages * settings.page_size
    return WorkerPlan(
        role,
        settings.roles.count(role),
        **asdict(config.layout),
        weight_bytes=inventory.weight_bytes,
        cache_bytes=tokens * budget.token_bytes,
        bytes_per_token=budget.token_bytes,
        tokens=tokens,
        context_length=max(config.context_length(pages, budget.groups), 0),
        handoff_bytes=budget.transfer_bytes(prompt_tokens - 1) * config.layout.replica_size,
        problem=problem,
    )


def _describe(worker: WorkerPlan, prompt_tokens: int, *, hands_off: bool) -> str:
    rows = {
        "weights per rank": f"{worker.weight_bytes / _GIB:,.2f} GiB",
        "cache per rank": f"{worker.cache_bytes / _GIB:,.2f} GiB",
        "bytes per token": f"{worker.bytes_per_token:,}",
        "tokens that fit": f"{worker.tokens:,}" + " in each replica" * (worker.dp_size > 1),
        "longest request": f"{worker.context_length:,} tokens",
    }
    if hands_off and worker.role == "decode":
        rows["hand-off"] = (
            f"{worker.handoff_bytes:,} bytes for a prompt of {prompt_tokens:,} tokens"
        )
    if worker.problem:
        rows["does not fit"] = worker.problem
    title = f"{worker.role}: {worker.ranks} rank(s), DP {worker.dp_size}, CP {worker.cp_size}"
    return "\n".join([title, *(f"  {name:<17} {value}" for name, value in rows.items())])
