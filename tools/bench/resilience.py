"""What a lost worker and an overload cost the client. Run it with `python -m`, and any model."""

import asyncio
import json
import random
import signal
import statistics
import sys
import time
from itertools import pairwise

import psutil
import uvloop

from baton_cli.client.reply import Json
from baton_cli.client.server import Server
from tools.bench.services import address_of, raw_post, serving, shared_once_bytes
from tools.bench.workloads import poisson_arrivals
from tools.smollm2 import smollm2_folder

STREAMS = 4
PLACES = 16
ROUNDS, SECONDS = 6, 8  # the two loads take turns, since a machine's speed drifts


def completion(prompt: int, output: int) -> Json:
    tokens = random.choices(range(1000, 30000), k=prompt)
    return {"prompt": tokens, "max_tokens": output, "ignore_eos": True, "stream": True, "baton": {}}


async def longest_pause(server: Server, blow: signal.Signals) -> float:
    """Of any stream, when one of the decode workers gets the signal. It includes recomputing."""
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]

    async def read(times: list[float]) -> None:
        body = completion(32, 64) | {"return_token_ids": True}
        await server.generate(body, on_chunk=lambda _: times.append(time.monotonic()))

    while len(workers := await server.call("/workers")) < 2:  # noqa: ASYNC110
        await asyncio.sleep(1)
    reading = asyncio.gather(*map(read, arrivals))
    while min(map(len, arrivals)) < 8:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    workers = await server.call("/workers")
    victim = psutil.Process(max(workers, key=lambda worker: worker["running"])["pid"])
    victim.send_signal(blow)
    await reading
    if blow is signal.SIGSTOP:
        victim.resume()
    return max(after - before for times in arrivals for before, after in pairwise(times))


class Load:
    def __init__(self, server: Server, mesh: psutil.Process) -> None:
        self._address = address_of(server)
        self._mesh = mesh
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._writers: set[asyncio.StreamWriter] = set()
        self._tokens = self._served = 0
        self._refusals: list[float] = []  # the seconds that each took

    async def saturate(self) -> Json:
        """Every place is always taken, and nobody is refused."""

        async def client() -> None:
            while True:
                await self._ask()

        clients = [asyncio.create_task(client()) for _ in range(2 * PLACES)]
        return await self._observe(clients)

    async def flood(self, requests_per_second: float) -> Json:
        arrivals = poisson_arrivals(self._ask, requests_per_second)
        return await self._observe([asyncio.create_task(arrivals)])

    async def _ask(self) -> None:
        """By hand, since an HTTP client would take a tenth of the cores that are being measured."""
        start = time.monotonic()
        body = completion(32, random.randint(16, 48))
        body["stream_options"] = {"include_usage": True}
        line = self._idle.pop() if self._idle else await asyncio.open_connection(*self._address)
        reader, writer = line
        self._writers.add(writer)
        writer.write(raw_post("/v1/completions", body))
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 429"):
            await reader.readuntil(b"}}")
            self._refusals.append(time.monotonic() - start)
        else:
            events = await reader.readuntil(b"\r\n0\r\n\r\n")
            assert b'"completion_tokens":%d,' % body["max_tokens"] in events, events
            self._tokens = self._tokens + body["max_tokens"]
            self._served = self._served + 1
        self._idle.append(line)

    async def _observe(self, traffic: list[asyncio.Task[None]]) -> Json:
        await asyncio.sleep(SECONDS / 3)
        self._tokens = 0
        self._served = 0
        self._refusals = []
        await asyncio.sleep(SECONDS)
        for task in traffic:
            task.result() if task.done() else task.cancel()
        await asyncio.wait(traffic)
        for writer in self._writers:  # which cancels what is left, and empties the places
            writer.close()
        return {
            "requests": round(self._served / SECONDS, 2),
            "tokens": round(self._tokens / SECONDS, 1),
            "refused": len(self._refusals),
            "slowest_refusal_seconds": round(max(self._refusals, default=0), 3),
            "memory_mib": shared_once_bytes(self._mesh) >> 20,
        }


async def main(model: str | None = None) -> None:
    model = model or smollm2_folder()
    two = ("--prefill-workers", 0, "--decode-workers", 2, "--cpu-threads", 1)
    async with serving("serve", model, *two) as (server, _):
        for blow in (signal.SIGSTOP, signal.SIGKILL):
            print(json.dumps({blow.name: round(await longest_pause(server, blow), 2)}))
    bounds = ("--max-running-requests", PLACES, "--max-queued-requests", PLACES)
    async with serving("serve", model, *bounds, "--max-total-tokens", 2048) as (server, mesh):
        rounds = []
        for _ in range(ROUNDS):
            peak = await Load(server, mesh).saturate()
            flooded = await Load(server, mesh).flood(10 * peak["requests"])
            rounds.append(flooded["tokens"] / peak["tokens"])
            print(json.dumps({"saturated": peak, "ten_times": flooded}))
        print(json.dumps({"share_of_peak": round(statistics.fmean(rounds), 3)}))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
