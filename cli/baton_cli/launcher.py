"""`baton serve`: starts each service as its own process, and keeps them all running."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from baton_cli.brokers import start_broker
from baton_cli.client.health import is_healthy
from baton_cli.placement import check_devices, count_gpus, describe, place
from baton_cli.supervision import Supervised
from baton_core.checkpoint import locate
from baton_core.network import LOOPBACK, is_wildcard, join_address, listen
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_core.weight_files import offer_weight_files

log = logging.getLogger(__name__)


async def serve(settings: Settings, drain: Drain) -> None:
    gpus = count_gpus(settings)
    for line in [*settings.notices(on_gpu=gpus > 0), *describe(settings, gpus)]:
        log.info("%s", line)
    check_devices(settings, gpus)
    leads = settings.node_rank == 0
    if leads:
        with listen(settings.host, settings.gateway_port) as probe:
            settings = settings.changed(port=probe.getsockname()[1])
    folder = await asyncio.to_thread(_fetch_model, settings, gpus)
    settings = settings.changed(model_path=str(folder), served_model_name=settings.model_name)
    if not gpus:
        offer_weight_files(settings)

    async with AsyncExitStack() as stack:
        if leads:
            settings = await _with_brokers(settings, stack)
        placed = place(settings, gpus)
        gateways = [_gateway(settings, [own for _, own in placed])] if leads else []
        workers = [_start(f"{role} worker", role, own) for role, own in placed]
        services = gateways + workers
        stack.push_async_callback(_stop, services)
        if leads:
            await first_of(_until_serving(settings), *(each.fail_if_it_ends() for each in services))
        await first_of(drain.begun(), *(each.keep_running() for each in services))
        # Once the gateway has drained, its workers have nothing left to do.
        await asyncio.gather(*(each.child.drain(drain.seconds) for each in gateways or workers))


def _start(name: str, command: str, settings: Settings) -> Supervised:
    return Supervised(name, [sys.executable, "-m", "baton_cli", command], settings.as_environment())


def _fetch_model(settings: Settings, gpus: int) -> Path:
    """Download once for all the workers, and only a model that they will be able to run."""
    from baton_gateway.service import check

    folder = locate(settings.model_path, weights=False)
    local = settings.changed(model_path=str(folder))
    # Other machines have no gateway to tell a failed start from a failure worth a restart.
    follows = settings.node_rank > 0
    if follows or not any(folder.glob("*.safetensors")):
        from baton_engine.ranks.loading import preflight

        for role, own in place(local, gpus):
            config, ops = preflight(own, role)
    check(local)
    folder = locate(settings.model_path, weights=True)
    if follows:
        from baton_engine.ranks.loading import open_checkpoint

        config.inventory(open_checkpoint(config).outline(), ops)
    return folder


async def _with_brokers(settings: Settings, stack: AsyncExitStack) -> Settings:
    private: dict[str, str | None] = {}
    notes = []
    guarded = settings.secret is not None
    for scheme, name, without in [
        ("nats", "NATS", "embedded discovery (no NATS)"),
        ("redis", "Redis", "embedded sessions (no Redis)"),
    ]:
        if getattr(settings, f"{scheme}_url"):
            notes.append(f"the given {name} server")
        elif not settings.embedded and (url := await start_broker(scheme, stack, guarded=guarded)):
            private[f"{scheme}_url"] = url
            private[f"{scheme}_password"] = None  # one that was given is another server's
            notes.append(
                f"a private {name} server at {scheme}://{url.split('/')[2].split('@')[-1]}"
            )
        else:
            notes.append(without)
    log.info("using %s", " and ".join(notes))
    return settings.changed(**private)


def _gateway(settings: Settings, workers: list[Settings]) -> Supervised:
    addresses = [join_address(worker.host, worker.port or 0) for worker in workers]
    fixed_list = None if settings.nats_url else ",".join(addresses)
    own = settings.changed(worker_addresses=fixed_list, await_workers=len(workers))
    return _start("gateway", "gateway", own)


async def _until_serving(settings: Settings) -> None:
    host = settings.host
    port = settings.port or 0
    if is_wildcard(host):
        host = "::1" if ":" in host else LOOPBACK
    while not await is_healthy(host, port):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    log.info("serving %s at http://%s", settings.model_name, join_address(host, port))


async def _stop(services: list[Supervised]) -> None:
    await asyncio.gather(*(service.stop() for service in services))
