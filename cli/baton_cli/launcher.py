"""`baton serve`: starts each service as its own process, and keeps them all running."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NoReturn

from baton_cli.brokers import start_broker
from baton_cli.client.health import is_healthy
from baton_cli.nodes import assign_nodes, launchers_meet
from baton_cli.placement import (
    check_devices,
    colocated,
    count_gpus,
    declare_sharing,
    describe,
    describe_colocation,
    listen_addresses,
    place,
)
from baton_cli.roster import Addresses, Roster, open_roster
from baton_cli.supervision import Supervised
from baton_core.checkpoint import locate
from baton_core.network import LOOPBACK, is_wildcard, join_address, listen
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.tasks import cancel, first_of
from baton_core.weight_files import offer_weight_files

log = logging.getLogger(__name__)


async def serve(settings: Settings, drain: Drain) -> None:
    gpus = count_gpus(settings)
    if alone := colocated(settings, gpus):
        log.warning("%s", describe_colocation(settings, gpus))
        settings = alone
    for line in [*settings.notices(on_gpu=gpus > 0), *describe(settings, gpus)]:
        log.info("%s", line)
    check_devices(settings, gpus)
    declare_sharing(settings, gpus)
    leads = settings.node_rank == 0
    if leads:
        with listen(settings.host, settings.gateway_port) as probe:
            settings = settings.changed(port=probe.getsockname()[1])
    folder = await asyncio.to_thread(_fetch_model, settings, gpus)
    settings = settings.changed(model_path=str(folder), served_model_name=settings.model_name)
    if not gpus:
        offer_weight_files(settings.changed(nnodes=1))

    async with AsyncExitStack() as stack:
        if leads:
            settings = await _with_brokers(settings, gpus, stack)
        roster = await open_roster(settings, stack, gpus)
        roster.announce(listen_addresses(settings, roster.addresses, gpus))
        await first_of(roster.keep_current(), _run_services(settings, gpus, roster, drain))


async def _run_services(settings: Settings, gpus: int, roster: Roster, drain: Drain) -> None:
    await roster.until_complete()
    addresses = roster.addresses
    services = [_start(role, own) for role, own in _services(settings, gpus, addresses)]
    leads = settings.node_rank == 0
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_stop, services)
        following = asyncio.create_task(_follow(roster, addresses, services, settings, gpus))
        stack.push_async_callback(cancel, [following])
        if leads:
            await first_of(_until_serving(settings), *(each.fail_if_it_ends() for each in services))
        await first_of(drain.begun(), following, *(each.keep_running() for each in services))
        # Once the gateway has drained, its workers have nothing left to do.
        draining = services[:1] if leads else services
        await asyncio.gather(*(each.child.drain(drain.seconds) for each in draining))


def _services(settings: Settings, gpus: int, addresses: Addresses) -> list[tuple[str, Settings]]:
    """Each one's command and settings. On node 0, the gateway is first."""
    workers = place(settings, gpus, addresses)
    if settings.node_rank > 0:
        return [*workers]
    fixed_list = ",".join(addresses[index] for index in sorted(addresses))
    gateway = settings.changed(
        worker_addresses=None if settings.nats_url else fixed_list, await_workers=len(addresses)
    )
    return [("gateway", gateway), *workers]


def _start(command: str, settings: Settings) -> Supervised:
    name = command if command == "gateway" else f"{command} worker"
    return Supervised(name, [sys.executable, "-m", "baton_cli", command], settings.as_environment())


async def _follow(
    roster: Roster, addresses: Addresses, services: list[Supervised], settings: Settings, gpus: int
) -> NoReturn:
    """When a node comes back at another address, restart the services that were given the old."""
    while True:
        await roster.until_changed(addresses)
        addresses = roster.addresses
        for service, (_, own) in zip(services, _services(settings, gpus, addresses), strict=True):
            await service.reconfigure(own.as_environment(), settings.drain_timeout)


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


async def _with_brokers(settings: Settings, gpus: int, stack: AsyncExitStack) -> Settings:
    private: dict[str, str | None] = {}
    notes = []
    guarded = bool(settings.secret or settings.api_keys_file)
    # A private server is on loopback, where workers on other nodes could not announce themselves.
    may_start = {"nats": not launchers_meet(assign_nodes(settings, gpus)), "redis": True}
    for scheme, name, without in [
        ("nats", "NATS", "embedded discovery (no NATS)"),
        ("redis", "Redis", "embedded sessions (no Redis)"),
    ]:
        if getattr(settings, f"{scheme}_url"):
            notes.append(f"the given {name} server")
        elif (
            may_start[scheme]
            and not settings.embedded
            and (url := await start_broker(scheme, stack, guarded=guarded))
        ):
            private[f"{scheme}_url"] = url
            private[f"{scheme}_password"] = None  # one that was given is another server's
            notes.append(
                f"a private {name} server at {scheme}://{url.split('/')[2].split('@')[-1]}"
            )
        else:
            notes.append(without)
    log.info("using %s", " and ".join(notes))
    return settings.changed(**private)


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
