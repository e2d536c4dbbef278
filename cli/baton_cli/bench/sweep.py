"""Runs every level on every server. They take turns, so that a drifting machine favours none."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from baton_cli.bench.results import Curve, Point, Results
from baton_cli.bench.traffic import Level, Workload
from baton_cli.client.reply import Json
from baton_cli.client.server import Server
from baton_cli.client.terminal import progress


async def sweep(
    results: Results,
    workload: Workload,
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
            form = await workload.find_form(server, api, extra_body)
            curve = Curve(name=name, url=server.url, model=server.model, api=form.api)
            results.servers.append(curve)
            benchmarked.append((server, form, curve))
        for index, level in enumerate(levels):
            seed = f"{results.seed}/{index}"
            for server, form, curve in benchmarked:
                with progress(f"{curve.name}, {level}", level.conversations * load.turns) as step:
                    traffic = await workload.send(server, form, level, seed, step)
                curve.points.append(Point.of(level, traffic, results.objective))
                on_point()
