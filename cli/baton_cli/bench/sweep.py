"""Runs every level on every server. They take turns, so that a drifting machine favours none."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from baton_cli.bench.loads import PromptForm
from baton_cli.bench.results import Curve, Point, Results
from baton_cli.bench.traffic import Level, send
from baton_cli.client.reply import Json
from baton_cli.client.server import Server
from baton_cli.client.terminal import progress


async def sweep(
    results: Results,
    servers: dict[str, Server],
    levels: list[Level],
    api: str | None,
    extra_body: Json,
    on_point: Callable[[], None],
) -> None:
    """Adds a curve for each server to the results."""
    load = results.load
    benchmarked = []
    async with AsyncExitStack() as stack:
        for name, server in servers.items():
            await stack.enter_async_context(server)
            form = await PromptForm.find(server, api, load, extra_body)
            curve = Curve(name=name, url=server.url, model=server.model, api=form.api)
            results.servers.append(curve)
            benchmarked.append((server, form, curve))
        for index, level in enumerate(levels):
            for server, form, curve in benchmarked:
                with progress(f"{curve.name}, {level}", level.conversations * load.turns) as step:
                    traffic = await send(server, form, load, level, f"{results.seed}/{index}", step)
                curve.points.append(Point.of(level, traffic, results.objective))
                on_point()
