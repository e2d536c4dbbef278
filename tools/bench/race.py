"""Tokens per second through the HTTP API, for Baton and any peers, which take turns."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Literal

from baton_cli.client.server import Server
from tools.bench.services import serving
from tools.bench.workloads import complete, model_path, report

Figure = Literal["prefill", "decode", "output"]


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    output: int
    rows: Mapping[str, Figure]


WORK = {
    "chat": Work(1, 128, 128, {"chat": "decode"}),
    "batch": Work(16, 128, 64, {"batch": "output"}),
    "prefill": Work(1, 2048, 2, {"prefill": "prefill"}),
    "long": Work(1, 8192, 64, {"long-prefill": "prefill", "long-decode": "decode"}),
}


async def race(model: str, works: Sequence[str], peers: Mapping[str, str], rounds: int) -> None:
    """`model` may end with a colon and a quantisation. `peers` are other servers of it, by name."""
    checkpoint, _, quantization = model.partition(":")
    flags = ["--quantization", quantization] if quantization else []
    async with AsyncExitStack() as stack:
        baton, _ = await stack.enter_async_context(serving("serve", model_path(checkpoint), *flags))
        servers = {"baton": baton}
        for name, url in peers.items():
            servers[name] = await stack.enter_async_context(Server(url, None, None, timeout=1800))
        for server in servers.values():
            await complete(server, 32, 8)
        for work in works:
            for row, rates in (await _medians(servers, WORK[work], rounds)).items():
                ours = rates.pop("baton")
                others = "".join(f" | {n} {r:.1f} ({ours / r:.2f}×)" for n, r in rates.items())
                report(f"{model} {row}, tokens/s", f"{ours:.1f}{others}")


async def _medians(
    servers: Mapping[str, Server], work: Work, rounds: int
) -> dict[str, dict[str, float]]:
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, server in servers.items():
            rates[name].append(await measure(server, work))
    return {
        row: {name: statistics.median(each[figure] for each in own) for name, own in rates.items()}
        for row, figure in work.rows.items()
    }


async def measure(server: Server, work: Work) -> dict[Figure, float]:
    start = time.perf_counter()
    requests = (complete(server, work.prompt, work.output) for _ in range(work.requests))
    replies = await asyncio.gather(*requests)
    end = time.perf_counter()
    first = max(reply.arrivals[0] if reply.arrivals else end for reply in replies)
    return {
        "prefill": work.requests * work.prompt / (first - start),
        "decode": (work.output - 1) / max(end - first, 1e-9),
        "output": work.requests * work.output / (end - start),
    }
