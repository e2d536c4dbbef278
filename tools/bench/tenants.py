"""How two keys share a small mesh through two gateways."""

import asyncio
import statistics
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from baton_cli.client.server import Overloaded, Server
from baton_core.tasks import cancel
from tools.bench.services import serving
from tools.bench.workloads import model_path, random_request, report

_SLOTS = 8
_CAPACITY = 2 * _SLOTS
_KEYS = "keys: [{name: a, key: a}, {name: b, key: b}, {name: c, key: c, weight: 3}]"
_SAMPLES = 20
_SHARING_SECONDS = 30
_RAMP_SECONDS = 4


@dataclass
class _Tally:
    tokens: int = 0
    refusals: int = 0


@asynccontextmanager
async def _mesh(model: str, *flags: object) -> AsyncIterator[dict[str, list[Server]]]:
    """For each key, a client of each gateway."""
    async with AsyncExitStack() as stack:
        keys = Path(stack.enter_context(TemporaryDirectory()), "keys.yaml")
        await asyncio.to_thread(keys.write_text, _KEYS)
        limits = "--max-running-requests", _SLOTS, "--max-queued-requests", _SLOTS
        shared = model_path(model), "--api-keys-file", keys, *limits
        first, _ = await stack.enter_async_context(serving("serve", *shared, *flags, key="a"))
        addresses = ",".join(worker["address"] for worker in await first.call("/workers"))
        second, _ = await stack.enter_async_context(
            serving("gateway", *shared, "--worker-addresses", addresses, key="a")
        )
        yield {
            key: [
                await stack.enter_async_context(Server(each.url, key, None, 600, retries=0))
                for each in (first, second)
            ]
            for key in "abc"
        }


@asynccontextmanager
async def _flood(servers: list[Server], clients: int) -> AsyncIterator[_Tally]:
    """Each client sends again as soon as it has an answer, or a moment after a refusal."""
    tally = _Tally()

    async def send_for_ever(server: Server) -> None:
        while True:
            with suppress(Overloaded):
                reply = await server.generate(_request())
                tally.tokens += reply.output_tokens
                continue
            tally.refusals += 1
            await asyncio.sleep(0.5)

    each = zip(range(clients), cycle(servers))
    tasks = [asyncio.create_task(send_for_ever(server)) for _, server in each]
    try:
        await asyncio.sleep(_RAMP_SECONDS)
        yield tally
    finally:
        await cancel(tasks)


def _request(new_tokens: int = 48) -> dict[str, object]:
    return random_request(64, new_tokens)


async def _first_token(servers: list[Server]) -> float:
    """The median. A refusal ends the benchmark."""
    seconds = []
    for _, server in zip(range(_SAMPLES), cycle(servers)):
        seconds.append((await server.generate(_request(4))).first_token_seconds)
        await asyncio.sleep(0.2)
    return statistics.median(seconds)


async def light_beside_heavy(model: str = "granite") -> None:
    async with _mesh(model) as clients:
        alone = await _first_token(clients["a"])
        async with _flood(clients["b"], 10 * _CAPACITY) as heavy:
            beside = await _first_token(clients["a"])
    report(f"{model}: a light key's first token alone", f"{alone * 1000:.0f} ms")
    report(f"{model}: and beside ten times the capacity", f"{beside / alone:.2f}×")
    report(f"{model}: refusals of the light key, and of the heavy", f"0 and {heavy.refusals}")


async def weighted_shares(model: str = "smollm2") -> None:
    async with (
        _mesh(model) as clients,
        _flood(clients["a"], 2 * _CAPACITY) as one,
        _flood(clients["c"], 2 * _CAPACITY) as three,
    ):
        one.tokens = three.tokens = 0
        await asyncio.sleep(_SHARING_SECONDS)
        ratio = three.tokens / one.tokens
    report(f"{model}: tokens of a key of weight 3, against one of weight 1", f"{ratio:.2f}×")


async def sharing() -> None:
    for model in "granite", "smollm2":
        await light_beside_heavy(model)
    await weighted_shares()
