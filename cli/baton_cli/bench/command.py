"""The flags of `baton bench`."""

import asyncio
import math
import os
import random
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from baton_cli.client import options
from baton_core.errors import StartupError

Number = TypeVar("Number", int, float)

_FEWEST_CONVERSATIONS = 8
_ROUNDS = 4
_ARRIVAL_SECONDS = 30
_SHARED_TOKENS = 1024
_TURNS = 4


class LoadName(StrEnum):
    RANDOM = "random"
    SHARED_PREFIX = "shared-prefix"
    MULTI_TURN = "multi-turn"


def bench(
    url: Annotated[
        list[str] | None,
        typer.Option(
            envvar="BATON_URL",
            metavar="[NAME=]URL",
            help="A server's root, without /v1. Repeat it to set servers side by side.",
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="One for all servers, or one for each. Default: BATON_API_KEY."),
    ] = None,
    model: options.Model = None,
    load: Annotated[LoadName, typer.Option(help="What the prompts share.")] = LoadName.RANDOM,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="New in each request.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="In each reply.")] = 128,
    prefix_tokens: Annotated[
        int | None, typer.Option(min=0, help=f"Shared by all. For shared-prefix: {_SHARED_TOKENS}.")
    ] = None,
    turns: Annotated[
        int | None, typer.Option(min=1, help=f"In a conversation. For multi-turn: {_TURNS}.")
    ] = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N,...", help="Conversations at once. Default: 1.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(metavar="R,...", help="Or Poisson arrivals, so many a second.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"At each level. Default: {_ROUNDS} rounds, or {_ARRIVAL_SECONDS} s of arrivals.",
        ),
    ] = None,
    max_ttft: Annotated[float, typer.Option(min=0, help="Goodput's first token, in ms.")] = 2000,
    max_tpot: Annotated[float, typer.Option(min=0, help="Goodput's later tokens, in ms.")] = 100,
    api: Annotated[
        options.Api | None, typer.Option(help="Default: completions, if the server has it.")
    ] = None,
    extra_body: options.ExtraBody = "{}",
    seed: Annotated[int | None, typer.Option(help="Default: fresh, so no cache helps.")] = None,
    beside: Annotated[
        list[Path] | None, typer.Option(help="An earlier --output to show too; may be repeated.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Save the results as JSON.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput: .png, .svg or .pdf.")
    ] = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Measure latency, throughput and goodput at one or more levels of load."""
    from baton_cli.bench.loads import Load
    from baton_cli.bench.results import Objective, Results
    from baton_cli.bench.sweep import sweep
    from baton_cli.bench.traffic import Level
    from baton_cli.client.files import check_writable, import_extra
    from baton_cli.client.server import Server
    from baton_cli.client.terminal import show

    if prefix_tokens is None:
        prefix_tokens = _SHARED_TOKENS if load is LoadName.SHARED_PREFIX else 0
    turns = turns or (_TURNS if load is LoadName.MULTI_TURN else 1)
    results = Results(
        load=Load(
            name=load.value,
            prefix_tokens=prefix_tokens,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            turns=turns,
        ),
        objective=Objective(ttft_ms=max_ttft, tpot_ms=max_tpot),
        seed=random.getrandbits(32) if seed is None else seed,
        servers=[],
    )
    for path in beside or []:
        results.include(Results.read(path), path)

    def size(default: float) -> int:
        return math.ceil(requests / turns if requests else max(default, _FEWEST_CONVERSATIONS))

    if rate and concurrency:
        raise StartupError("give --concurrency or --rate, not both")
    if rate:
        rates = _sweep("--rate", rate, float)
        levels = [Level(rate=r, conversations=size(r * _ARRIVAL_SECONDS)) for r in rates]
    else:
        widths = _sweep("--concurrency", concurrency or "1", int)
        levels = [Level(concurrency=n, conversations=max(size(n * _ROUNDS), n)) for n in widths]

    servers: dict[str, Server] = {}
    for name, address, key in _parse_servers(url or [options.DEFAULT_URL], api_key or []):
        server = Server(address, key, model, timeout, retries=0)  # a refusal is a result here
        if servers.setdefault(name or server.url.partition("://")[2], server) is not server:
            raise StartupError(f"--url {name or server.url} is given twice")

    if output:
        check_writable(output)
    if plot:
        plotter = import_extra("baton_cli.bench.plot", "tools", "--plot")
        plotter.check(plot)

    def save() -> None:
        if output:
            results.save(output, indent=2)

    asyncio.run(sweep(results, servers, levels, api, options.extra_fields(extra_body), save))
    show(results.as_json(indent=2) if as_json else str(results))
    if plot:
        plotter.draw(results, plot)
    measured = [point for curve in results.servers[-len(servers) :] for point in curve.points]
    raise typer.Exit(0 if any(point.completed for point in measured) else 1)


def _sweep(flag: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    try:
        values = sorted(kind(word) for word in text.replace(",", " ").split())
    except ValueError:
        values = []
    if not values or not all(0 < value < math.inf for value in values):
        raise StartupError(f"{flag} {text}: give positive numbers, such as 1,4,16")
    return values


def _parse_servers(urls: list[str], keys: list[str]) -> list[tuple[str, str, str | None]]:
    """The name, address and key of each server."""
    if len(keys) not in (0, 1, len(urls)):
        raise StartupError("give one --api-key for all the servers, or one for each --url")
    benchmarked = []
    for index, given in enumerate(urls):
        named = re.fullmatch(r"([^:/=]+)=(.*)", given)
        name, address = named.groups() if named else ("", given)
        key = keys[index % len(keys)] if keys else os.environ.get("BATON_API_KEY")
        benchmarked.append((name, address, key))
    return benchmarked
