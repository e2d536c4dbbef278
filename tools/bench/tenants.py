"""How two keys share a small mesh through two gateways."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from baton_cli.client.server import Overloaded, Server
from baton_core.tasks import cancel
from tools.bench.services import serving
from tools.bench.workloads import model_path, poisson_arrivals, random_request, report

_SLOTS = 8
_CAPACITY = 2 * _SLOTS
_KEYS = "keys: [{name: a, key: a}, {name: b, key: b}, {name: c, key: c, weight: 3}]"
_SAMPLES = 40
_COUNTING_SECONDS = 30
_REPLY_TOKENS = 48
_RAMP_SECONDS = 4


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
async def _running(senders: Iterable[Coroutine[None, None, None]]) -> AsyncIterator[None]:
    tasks = list(map(asyncio.create_task, senders))
    try:
        await asyncio.sleep(_RAMP_SECONDS)
        yield
    finally:
        await cancel(tasks)


@dataclass
class _Load:
    """One key's requests."""

    servers: list[Server]
    tokens: int = 0
    refusals: int = 0

    def from_clients(self, count: int) -> AbstractAsyncContextManager[None]:
        """Each sends again as soon as it has an answer, or a moment after a refusal."""
        return _running(map(self._send_for_ever, islice(cycle(self.servers), count)))

    def at_rate(self, requests_per_second: float) -> AbstractAsyncContextManager[None]:
        servers = cycle(self.servers)
        arrivals = poisson_arrivals(lambda: self._is_served(next(servers)), requests_per_second)
        return _running([arrivals])

    async def _send_for_ever(self, server: Server) -> None:
        while True:
            if not await self._is_served(server):
                await asyncio.sleep(0.5)

    async def _is_served(self, server: Server) -> bool:
        try:
            reply = await server.generate(_request())
        except Overloaded:
            self.refusals += 1
            return False
        self.tokens += reply.output_tokens
        return True


def _request(new_tokens: int = _REPLY_TOKENS) -> dict[str, object]:
    return random_request(64, new_tokens)


async def _first_token(servers: list[Server]) -> float:
    """The median. A refusal ends the benchmark."""
    seconds = []
    for server in islice(cycle(servers), _SAMPLES):
        seconds.append((await server.generate(_request(4))).first_token_seconds)
        await asyncio.sleep(0.2)
    return statistics.median(seconds)


async def _requests_per_second(servers: list[Server]) -> float:
    """With the queue just full."""
    load = _Load(servers)
    async with load.from_clients(_CAPACITY):
        load.tokens = 0
        await asyncio.sleep(_COUNTING_SECONDS)
        return load.tokens / _REPLY_TOKENS / _COUNTING_SECONDS


async def light_beside_heavy(model: str = "granite") -> None:
    async with _mesh(model) as clients:
        capacity = await _requests_per_second(clients["b"])
        report(f"{model}: the capacity", f"{capacity:.1f} requests a second")
        alone = await _first_token(clients["a"])
        report(f"{model}: a light key's first token alone", f"{alone * 1000:.0f} ms")
        heavy = _Load(clients["b"])
        for name, offer in (
            ("ten times that rate", partial(heavy.at_rate, 10 * capacity)),
            (f"{10 * _CAPACITY} clients", partial(heavy.from_clients, 10 * _CAPACITY)),
        ):
            async with offer():
                heavy.refusals = 0
                started = time.monotonic()
                beside = await _first_token(clients["a"])
                refusals = heavy.refusals / (time.monotonic() - started)
            figure = f"{beside / alone:.2f}×, and they get {refusals:.0f} refusals a second"
            report(f"{model}: and beside {name}", figure)


async def weighted_shares(model: str = "smollm2") -> None:
    async with _mesh(model) as clients:
        one = _Load(clients["a"])
        three = _Load(clients["c"])
        async with one.from_clients(2 * _CAPACITY), three.from_clients(2 * _CAPACITY):
            one.tokens = three.tokens = 0
            await asyncio.sleep(_COUNTING_SECONDS)
            ratio = three.tokens / one.tokens
    report(f"{model}: tokens of a key of weight 3, against one of weight 1", f"{ratio:.2f}×")


async def sharing() -> None:
    for model in "granite", "smollm2":
        await light_beside_heavy(model)
    await weighted_shares()
