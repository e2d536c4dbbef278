"""The flags of `baton bench`."""

import asyncio
import os
import random
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from baton_cli.client import options
from baton_core.errors import StartupError


class LoadName(StrEnum):
    RANDOM = "random"
    SHARED_PREFIX = "shared-prefix"
    MULTI_TURN = "multi-turn"


class TimestampUnit(StrEnum):
    MILLISECONDS = "ms"
    SECONDS = "s"


class TooLong(StrEnum):
    SKIP = "skip"
    TRUNCATE = "truncate"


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
    load: Annotated[
        LoadName | None, typer.Option(help="What the prompts share. Default: random.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="New in each request. Default: 128.")
    ] = None,
    output_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="In each reply, or for a trace at most. Default: 128, or the trace's."
        ),
    ] = None,
    prefix_tokens: Annotated[
        int | None, typer.Option(min=0, help="Shared by all. For shared-prefix: 1024.")
    ] = None,
    turns: Annotated[
        int | None, typer.Option(min=1, help="In a conversation. For multi-turn: 4.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Replay JSON Lines: Mooncake's form, or chat requests.")
    ] = None,
    time_scale: Annotated[
        str | None,
        typer.Option(metavar="S,...", help="Multiplies a trace's times: 0.5 is twice as fast."),
    ] = None,
    timestamp_unit: Annotated[
        TimestampUnit | None, typer.Option(help="Of a trace. Default: ms, or s for Bailian's.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens for each of hash_ids. Default: 512, or 16 for Bailian's."),
    ] = None,
    too_long: Annotated[
        TooLong | None,
        typer.Option(help="For a trace's requests that exceed the context. Default: skip."),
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
            help="At each level. Default: 4 rounds, 30 s of arrivals, or the whole trace.",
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
    from baton_cli.bench.choices import Choices
    from baton_cli.bench.results import Objective, Results
    from baton_cli.bench.sweep import sweep
    from baton_cli.client.files import check_writable, import_extra
    from baton_cli.client.server import Server
    from baton_cli.client.terminal import note, show

    workload, levels = Choices(
        load=load,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        prefix_tokens=prefix_tokens,
        turns=turns,
        trace=trace,
        time_scale=time_scale,
        timestamp_unit=timestamp_unit,
        block_size=block_size,
        too_long=too_long,
        concurrency=concurrency,
        rate=rate,
        requests=requests,
    ).resolve()
    results = Results(
        load=workload.load,
        objective=Objective(ttft_ms=max_ttft, tpot_ms=max_tpot),
        seed=random.getrandbits(32) if seed is None else seed,
        servers=[],
    )
    for path in beside or []:
        results.include(Results.read(path), path)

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

    fields = options.extra_fields(extra_body)
    asyncio.run(sweep(results, workload, servers, levels, api, fields, save))
    show(results.as_json(indent=2) if as_json else str(results))
    if as_json:
        for warning in results.warnings():
            note(warning)
    if plot:
        plotter.draw(results, plot)
    measured = [point for curve in results.servers[-len(servers) :] for point in curve.points]
    raise typer.Exit(0 if all(point.completed and not point.failed for point in measured) else 1)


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
