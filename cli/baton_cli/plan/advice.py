"""Other layouts, for a command that does not fit or that wastes its KV cache."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from baton_cli.plan.planner import Alternative, Planner, WorkerPlan
from baton_core.errors import StartupError
from baton_core.settings import Settings, flag

WORKER_SIZES = (1, 2, 4, 8, 16, 32, 64)
_SOME_ADDRESS = "NODE0:5000"


def advise(planner: Planner, settings: Settings, implied: list[str]) -> list[WorkerPlan]:
    """The plan of each role, with alternatives wherever it is at fault.

    A peer's flags would give the `implied` settings other values in another layout, so each
    alternative states them.
    """
    kept = {name: getattr(settings, name) for name in implied}
    plans = planner.plan(settings)
    decode = plans[-1]
    if any(worker.problem for worker in plans):
        fitting = _smallest_layouts(planner, settings, kept, plans)
        return [replace(each, alternatives=fitting) if each.problem else each for each in plans]
    if decode.role == "decode" and decode.cp_size > 1:
        with_dp = _first_that_fits(planner, settings, kept, [decode.ranks], dp=True, cp=False)
        if with_dp and with_dp.tokens > decode.tokens * decode.dp_size:
            plans[-1] = replace(decode, alternatives=(with_dp,))
    return plans


def _smallest_layouts(
    planner: Planner, settings: Settings, kept: dict[str, Any], plans: list[WorkerPlan]
) -> tuple[Alternative, ...]:
    """One of the kind that was asked for, one with TP alone and one with DP attention."""
    weight_bytes = planner.unsharded_weight_bytes(settings)
    usable_bytes = planner.hardware.device_bytes * settings.mem_fraction_static
    sizes = [ranks for ranks in WORKER_SIZES if weight_bytes / ranks < usable_bytes]
    asked_cp = any(worker.cp_size > 1 for worker in plans)
    asked_dp = plans[-1].dp_size > 1 and plans[-1].cp_size == 1
    kinds = dict.fromkeys([(asked_dp, asked_cp), (False, False), (True, False)])
    found = [_first_that_fits(planner, settings, kept, sizes, dp=dp, cp=cp) for dp, cp in kinds]
    distinct = dict.fromkeys(filter(None, found))
    return tuple(sorted(distinct, key=lambda alternative: alternative.devices))


def _first_that_fits(
    planner: Planner,
    settings: Settings,
    kept: dict[str, Any],
    sizes: Iterable[int],
    *,
    dp: bool,
    cp: bool,
) -> Alternative | None:
    for ranks in sizes:
        changes = _layout_changes(settings, ranks, ranks if dp else 1, ranks if cp else 1)
        if "decode_workers" in kept:  # or the peer's flag would still ask for copies
            changes.setdefault("dp_size", 1)
        try:
            changes |= _node_changes(settings, planner.nodes_needed(settings.changed(**changes)))
            plans = planner.plan(settings.changed(**changes))
        except StartupError:  # the model cannot be divided like this
            continue
        if not any(worker.problem for worker in plans):
            devices = sum(worker.workers * worker.ranks for worker in plans)
            return Alternative(
                _as_flags(changes | kept), devices, plans[-1].tokens * plans[-1].dp_size
            )
    return None


def _layout_changes(settings: Settings, ranks: int, dp_size: int, cp_size: int) -> dict[str, Any]:
    """They override every flag of the layout that was given."""
    changes: dict[str, Any] = {"tp_size": ranks}
    for name in ("prefill_tp_size", "decode_tp_size"):
        if getattr(settings, name):
            changes[name] = ranks
    if dp_size > 1 or settings.dp_size > 1:
        changes["dp_size"] = dp_size
    if dp_size > 1:
        changes["enable_dp_attention"] = True
    if cp_size > 1 or settings.attn_cp_size or settings.enable_nsa_prefill_context_parallel:
        changes["attn_cp_size"] = cp_size
    return changes


def _node_changes(settings: Settings, nnodes: int) -> dict[str, Any]:
    if nnodes == settings.nnodes == 1:
        return {}
    if settings.dist_init_addr:
        return {"nnodes": nnodes}
    return {"nnodes": nnodes, "dist_init_addr": _SOME_ADDRESS}


def _as_flags(changes: dict[str, Any]) -> str:
    return " ".join(
        flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items()
    )
