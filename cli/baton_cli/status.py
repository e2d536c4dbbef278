"""`baton status`: the mesh at a glance, as one gateway sees it."""

import asyncio
import json
from typing import TYPE_CHECKING, Any

import typer
from rich.filesize import decimal

from baton_cli.client import options
from baton_cli.client.refused_peers import describe_refused_peers
from baton_cli.client.terminal import columns, show
from baton_core.generation import TIERS

if TYPE_CHECKING:
    from baton_cli.client.server import Server


def status(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    timeout: options.Timeout = 10,
    as_json: options.AsJson = False,
) -> None:
    """Show each worker's state, load and cache. Exits with 1 unless a request would be served."""
    from baton_cli.client.server import Server

    mesh = asyncio.run(_ask(Server(url, api_key, None, timeout, retries=0)))
    show(json.dumps(mesh, indent=2) if as_json else _describe(mesh))
    raise typer.Exit(1 if mesh["problem"] else 0)


async def _ask(server: "Server") -> dict[str, Any]:
    from baton_cli.client.server import ServerError

    async with server:
        workers = await server.call("/workers")
        problem = None
        try:
            await server.call("/health")
        except ServerError as error:
            problem = str(error)
    return {"url": server.url, "model": server.model, "problem": problem, "workers": workers}


def _describe(mesh: dict[str, Any]) -> str:
    state = f"not serving. {mesh['problem']}" if mesh["problem"] else "serving"
    lines = [f"{mesh['model']} at {mesh['url']}: {state}"]
    if rows := [_row(worker) for worker in mesh["workers"]]:
        lines += ["", _table(rows, left=4)]
    if rows := [row for worker in mesh["workers"] for row in _tier_rows(worker)]:
        lines += ["", _table(rows, left=2)]
    lines += describe_refused_peers(mesh["workers"])
    for worker in mesh["workers"]:
        if failures := worker["handoff_failures"]:
            lines.append(f"{worker['id']} computed {failures} prompt(s) whose hand-off failed")
        if errors := worker.get("disk_errors"):
            lines.append(f"{worker['id']} could not read or write {errors} page(s) on disk")
    return "\n".join(lines)


def _table(rows: list[dict[str, str]], left: int) -> str:
    return columns([list(rows[0]), *(list(row.values()) for row in rows)], left=left)


def _tier_rows(worker: dict[str, Any]) -> list[dict[str, str]]:
    """None unless it has more than the device's."""
    sizes = worker.get("tier_capacity_bytes", {})  # release 0.1.0 has no tiers
    return [
        {
            "worker": worker["id"],
            "tier": tier,
            "used": decimal(worker["tier_used_bytes"][tier]),
            "size": decimal(sizes[tier]),
            "tokens hit": f"{worker['tier_hit_tokens'][tier]:,}",
        }
        for tier in TIERS
        if tier in sizes and len(sizes) > 1
    ]


def _row(worker: dict[str, Any]) -> dict[str, str]:
    layout = [f"{worker['ranks']} {worker['device']}"]
    layout += [f"{kind}={size}" for kind in ("cp", "dp") if (size := worker[f"{kind}_size"]) > 1]
    steps = worker["verify_steps"]
    return {
        "worker": worker["id"],
        "address": worker["address"],
        "ranks": " ".join(layout),
        "state": "draining" if worker["draining"] else "up",
        "running": str(worker["running"]),
        "waiting": str(worker["waiting"]),
        "pages in use": f"{worker['pages_in_use']}/{worker['pages_total']}",
        "handed off": decimal(worker["kv_bytes_sent"] + worker["kv_bytes_received"]),
        "acceptance": f"{1 + worker['accepted_tokens'] / steps:.2f}" if steps else "-",
    }
