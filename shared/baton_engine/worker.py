"""The life of a worker process, whatever its role: start the ranks, load, serve, and fail whole."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NoReturn

import psutil

from baton_core.errors import WorkerFailure
from baton_core.layout import Role
from baton_core.network import join_address
from baton_core.process import Child, is_child
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_engine.blueprint import Blueprint
from baton_engine.engine import Engine
from baton_engine.fabric import Store
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.ranks.processes import connect, open_meeting_point, start_followers
from baton_engine.topology import Topology
from baton_kernels import Ops

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1
_LOST_PEER = "gloo"  # torch's errors name their source file


async def run_worker(
    settings: Settings, role: Role, serve: Callable[[Engine], Awaitable[None]]
) -> None:
    """Run this machine's ranks, and `serve` their engine if rank 0 is among them."""
    blueprint, ops = await asyncio.to_thread(preflight, settings, role)
    for notice in [] if is_child() else settings.notices(on_gpu=blueprint.device.type == "cuda"):
        log.info("%s", notice)
    leads = settings.node_rank == 0
    store = open_meeting_point(settings) if leads and blueprint.layout.ranks > 1 else None
    meeting_point = join_address(store.host, store.port) if store else settings.dist_init_addr
    async with AsyncExitStack() as stack:
        followers = start_followers(settings, role, meeting_point or "")
        for follower in followers:
            stack.push_async_callback(follower.stop)
        jobs = [_fail_with(follower) for follower in followers]
        try:
            await first_of(*jobs, *([_lead(blueprint, ops, store, serve)] if leads else []))
        except (RuntimeError, WorkerFailure) as error:
            await _blame(followers, error)


async def _lead(
    blueprint: Blueprint,
    ops: Ops,
    store: Store | None,
    serve: Callable[[Engine], Awaitable[None]],
) -> None:
    engine = await asyncio.to_thread(_load, blueprint, ops, store)
    if type(ops) is Ops:
        log.warning("the CPU kernels were not built, so this is slow; install a C++ compiler first")
    if engine.context_length < blueprint.context_limit:
        log.info(
            "the cache holds %d tokens; --max-total-tokens changes that", engine.context_length
        )
    log.info("ready on %d rank(s), with %s ops", blueprint.layout.ranks, ops.name)
    await first_of(engine.run(), serve(engine))


def _load(blueprint: Blueprint, ops: Ops, store: Store | None) -> Engine:
    checkpoint = open_checkpoint(blueprint)
    topology = connect(store, blueprint, 0) if store else Topology.build(blueprint.layout, 0)
    leader = load_rank(blueprint, checkpoint, ops, topology, blueprint.settings.peer_host)
    return Engine(leader, blueprint.fingerprint(checkpoint.digest()))


async def _fail_with(follower: Child) -> NoReturn:
    raise WorkerFailure(f"{follower.name}: {await follower.wait()}")


async def _blame(followers: list[Child], error: Exception) -> NoReturn:
    """A lost rank makes every other fail too, so look for the one that was first."""
    if followers:
        await asyncio.sleep(_LAST_WORDS_SECONDS)
    for follower in followers:
        if follower.running and psutil.Process(follower.pid).status() == psutil.STATUS_STOPPED:
            raise WorkerFailure(f"{follower.name} is frozen: {error}") from None
    causes = [f"{each.name}: {await each.wait()}" for each in followers if not each.running]
    if own := [cause for cause in causes if _LOST_PEER not in cause]:
        raise WorkerFailure(own[0]) from None
    raise error
