"""What the cache tiers gain for agents and after a restart, and what they cost without reuse."""

import asyncio
import statistics
import time
from tempfile import TemporaryDirectory

from baton_cli.client.reply import Reply
from baton_cli.client.server import Server
from tools.bench.services import serving
from tools.bench.workloads import model_path, random_request, random_tokens, report

_AGENTS = 12
_HISTORY = 4096
_NEW_TOKENS = 64  # that a turn adds to its history, before its reply
_REPLY_TOKENS = 32
_DEVICE_CACHE = ("--max-total-tokens", 3 * (_HISTORY + 256))
_HOST_TIER = ("--enable-hierarchical-cache", "--hicache-ratio", 5)
_RESTARTS = 3
_PAIRS = 30


def _disk_tier(folder: str) -> tuple[str, ...]:
    return "--hicache-storage-backend", "file", "--hicache-storage-dir", folder


async def _complete(server: Server, prompt: list[int], new_tokens: int) -> Reply:
    fields = {"prompt": prompt, "return_token_ids": True}
    return await server.generate(random_request(0, new_tokens) | fields)


async def agents() -> None:
    rates = []
    for name, flags in ("no tier", ()), ("host tier", _HOST_TIER):
        async with serving("serve", model_path("granite"), *_DEVICE_CACHE, *flags) as (server, _):
            histories = [random_tokens(_HISTORY) for _ in range(_AGENTS)]
            await _take_turns(server, histories)
            reusable = sum(len(history) for history in histories)
            started = time.perf_counter()
            cached = await _take_turns(server, histories)
            rates.append(_AGENTS / (time.perf_counter() - started))
        report(f"granite, {name}: turns in a minute", f"{60 * rates[-1]:.1f}")
        report(f"granite, {name}: reusable tokens that were hits", f"{cached / reusable:.1%}")
    report("granite: throughput with the host tier, against none", f"{rates[1] / rates[0]:.1f}×")


async def _take_turns(server: Server, histories: list[list[int]]) -> int:
    """Returns the cached tokens."""
    cached = 0
    for history in histories:
        history += random_tokens(_NEW_TOKENS)
        reply = await _complete(server, history, _REPLY_TOKENS)
        history += reply.token_ids
        cached += reply.cached_tokens
    return cached


async def restart() -> None:
    """The known prompt is the first request of each new server."""
    prompt = random_tokens(_HISTORY)
    seconds = []
    with TemporaryDirectory() as folder:
        for _ in range(1 + _RESTARTS):
            async with serving("serve", model_path("granite"), *_disk_tier(folder)) as (server, _):
                seconds.append((await _complete(server, prompt, 8)).first_token_seconds)
    cold, *warm = seconds
    report("granite: first token of a cold 4k prompt", f"{cold:.1f} s")
    report("granite: and after each restart", ", ".join(f"{each:.2f} s" for each in warm))
    report("granite: sooner by", f"{cold / statistics.median(warm):.0f}×")


async def cost() -> None:
    """Two servers take turns, so that the machine's drift falls on both."""
    model = model_path("granite")
    with TemporaryDirectory() as folder:
        async with (
            serving("serve", model) as (plain, _),
            serving("serve", model, *_disk_tier(folder)) as (tiered, _),
        ):
            ratios = []
            for number in range(-1, _PAIRS):  # the first pair warms up
                order = (plain, tiered) if number % 2 else (tiered, plain)
                seconds = {server: await _unshared_batch(server) for server in order}
                ratios.append(seconds[plain] / seconds[tiered])
    ratios = ratios[1:]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    figure = f"{statistics.fmean(ratios):.3f} ± {error:.3f}"
    report("granite: throughput with both tiers and no reuse, against none", figure)


async def _unshared_batch(server: Server) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(_complete(server, random_tokens(384), 16) for _ in range(2)))
    return time.perf_counter() - started
