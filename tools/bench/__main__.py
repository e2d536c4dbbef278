"""Measures the figures of docs/performance.md, on Linux. `make bench` runs every part."""

import argparse
import asyncio
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.bench import mesh, speculation, steps, tenants, tiers
from tools.bench.race import WORK, race
from tools.bench.workloads import model_path, report

_SHORT_WORK = ["chat", "batch", "prefill"]
_MODELS = {"mini": list(WORK), "granite": _SHORT_WORK, "smollm2": _SHORT_WORK}
_QUANTISED = {
    f"{model}:{quantization}": _MODELS[model]
    for model in ("mini", "granite")
    for quantization in ("int8", "int4")
}
RACES = _MODELS | {"mini-v4": list(WORK), "mini-v4-fp4": list(WORK)} | _QUANTISED


def ceilings() -> None:
    source = Path(__file__).with_name("ceilings.cpp")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-march=native", "-pthread"]
    with TemporaryDirectory() as folder:
        program = Path(folder, "ceilings")
        built = subprocess.run([*compiler, "-ffp-contract=fast", source, "-o", program])
        figures = subprocess.check_output(program, text=True) if built.returncode == 0 else None
    report("this machine's limits", figures or "not measured: that needs x86-64 and a compiler")


def run_module(name: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", f"tools.bench.{name}", *arguments], check=True)


PARTS: dict[str, Callable[[], object]] = {
    "ceilings": ceilings,
    "sparse": steps.sparse_attention,
    "verify": steps.verification,
    "fp8": steps.fp8_weights,
    "planning": partial(run_module, "planning"),
    "footprint": mesh.footprint,
    "prefill-memory": mesh.prefill_memory,
    "context": mesh.context_parallelism,
    "handoff": mesh.handoff,
    "agents": tiers.agents,
    "restart": tiers.restart,
    "tier-cost": tiers.cost,
    "tenants": tenants.sharing,
    "ngram": speculation.ngram,
    "mtp": speculation.mtp,
    "relay": partial(run_module, "relay"),
    "bystanders": partial(run_module, "bystanders"),
    "digest": partial(run_module, "digest"),
    "overhead": lambda: run_module("overhead", *map(model_path, _MODELS)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    every = [*PARTS, *RACES]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(every)}")
    parser.add_argument("--work", nargs="+", choices=WORK, help="only these rows of a model's race")
    parser.add_argument("--rounds", type=int, default=3, help="of a race")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="NAME=URL", help="a server to race"
    )
    options = parser.parse_args()
    parts = options.parts or every
    if unknown := set(parts) - set(every):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(every)}")
    if options.peer and len(RACES.keys() & parts) != 1:
        parser.error("with --peer, name the one model that the peers serve")
    if not all("=" in peer for peer in options.peer):
        parser.error("--peer takes NAME=URL")
    peers = dict(peer.split("=", 1) for peer in options.peer)
    for part in parts:
        if part in RACES:
            asyncio.run(race(part, options.work or RACES[part], peers, options.rounds))
        elif asyncio.iscoroutine(running := PARTS[part]()):
            asyncio.run(running)


if __name__ == "__main__":
    main()
