"""What the mesh itself costs and gains: start-up, memory, the hand-off and context parallelism."""

import asyncio
import os
import statistics
import time
from itertools import pairwise
from pathlib import Path

import psutil

from baton_cli.client.reply import Json
from baton_cli.client.server import Server
from baton_core.checkpoint import locate
from baton_core.tasks import cancel
from tools.bench.race import WORK, measure
from tools.bench.services import serving, shared_once_bytes
from tools.bench.workloads import complete, model_path, random_request, report

_STREAMS = 4
_CALM_SECONDS = 8


async def footprint() -> None:
    folder = locate(model_path("granite"), weights=True)
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    start = time.perf_counter()
    async with serving("serve", model_path("granite")) as (server, launcher):
        report("granite: seconds until ready", f"{time.perf_counter() - start:.1f}")
        await measure(server, batch := WORK["batch"])
        await complete(server, 2048, 2)
        await asyncio.sleep(1)  # for a heartbeat
        prompt_bytes = (await _worker(server, "decode"))["kv_bytes_received"]
        batched = batch.requests * (batch.prompt + batch.output)
        caches = prompt_bytes * (2 + batched / 2048)  # both workers keep the long prompt
        beyond = shared_once_bytes(launcher) - weights - caches
        figure = f"{beyond / 1e9:.2f} ({weights / 1e9:.2f}, {caches / 1e9:.2f})"
        report("granite: GB beyond the weights and the cache pages written", figure)


async def prefill_memory() -> None:
    async with serving("serve", model_path("mini")) as (server, _):
        pid = (await _worker(server, "prefill"))["pid"]
        idle = _status_bytes(pid, "VmRSS")
        for tokens in (2048, 4096, 8192):
            _forget_peak(pid)
            await complete(server, tokens, 2)
            growth = (_status_bytes(pid, "VmHWM") - idle) / 1e6
            report(f"mini: MB at the peak of a {tokens}-token prefill, above idle", f"{growth:.0f}")


async def context_parallelism() -> None:
    seconds = []
    for layout in ([], ["--tp-size", 2, "--enable-nsa-prefill-context-parallel"]):
        flags = ["--prefill-workers", 0, "--cpu-threads", 1, *layout]
        async with serving("serve", model_path("mini"), *flags) as (server, _):
            start = time.perf_counter()
            await complete(server, 8192, 1)
            seconds.append(time.perf_counter() - start)
    one, two = seconds
    figure = f"{one / two:.2f}× ({one:.1f} s, {two:.1f} s)"
    report("mini: 8k prefill on two one-core ranks against one", figure)


async def handoff() -> None:
    async with serving("serve", model_path("granite")) as (server, _):
        times: dict[bool, list[float]] = {True: [], False: []}
        for crosses in (True, False, False, True, True, False):
            reply = await complete(server, 1024, 2, baton={"handoff": crosses})
            times[crosses].append(reply.first_token_seconds)
        added = statistics.median(times[True]) / statistics.median(times[False]) - 1
        report("granite: time that a hand-off adds to a 1k prompt's", f"{added:+.1%}")
    async with serving("serve", model_path("granite"), "--cpu-threads", 1) as (server, _):
        for role, core in zip(("prefill", "decode"), sorted(os.sched_getaffinity(0)), strict=False):
            for thread in psutil.Process((await _worker(server, role))["pid"]).threads():
                os.sched_setaffinity(thread.id, {core})
        await _report_gaps(server, "a core each")
    async with serving("serve", model_path("granite"), "--prefill-workers", 0) as (server, _):
        await _report_gaps(server, "colocated")


async def _report_gaps(server: Server, layout: str) -> None:
    """Running streams' gaps between tokens, before a 4k prompt arrives and until its answer."""
    arrivals: dict[int, list[float]] = {}

    async def stream(index: int) -> None:
        request = random_request(32, 4000)
        await server.generate(request, on_chunk=lambda r: arrivals.update({index: r.arrivals}))

    streams = [asyncio.create_task(stream(index)) for index in range(_STREAMS)]
    while len(arrivals) < _STREAMS:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    start = time.perf_counter()
    await asyncio.sleep(_CALM_SECONDS)
    landing = asyncio.create_task(_first_pages(server))
    prompt = await complete(server, 4096, 2)
    await cancel([*streams, landing])

    def slow_gap(begin: float, end: float) -> float:
        pairs = (pair for times in arrivals.values() for pair in pairwise(times))
        gaps = sorted(after - before for before, after in pairs if begin < after <= end)
        return gaps[int(0.99 * len(gaps))]

    calm = slow_gap(start, prompt.sent)
    busy = slow_gap(prompt.sent, time.perf_counter())
    figure = f"{busy / calm:.2f}× ({calm * 1e3:.0f} ms, {busy * 1e3:.0f} ms)"
    report(f"granite, {layout}: p99 gap as a 4k prompt arrives", figure)
    if not landing.cancelled():
        early = (landing.result() - prompt.sent) / prompt.first_token_seconds
        report(f"granite, {layout}: first pages land, as a share of the wait", f"{early:.0%}")


async def _first_pages(server: Server) -> float:
    while not (await _worker(server, "decode"))["kv_bytes_received"]:  # noqa: ASYNC110
        await asyncio.sleep(1)
    return time.perf_counter()


async def _worker(server: Server, role: str) -> Json:
    workers: list[Json] = await server.call("/workers")
    return next(worker for worker in workers if worker["role"] == role)


def _forget_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _status_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])
