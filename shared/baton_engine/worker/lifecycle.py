"""The life of a worker process, whatever its role: start the ranks, load, serve, and fail whole."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import NoReturn, TypeVar

from baton_core.children import Child
from baton_core.errors import WorkerFailure
from baton_core.heap import use_one_heap
from baton_core.layout import Role
from baton_core.network import join_address
from baton_core.process import Drain, is_child
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.process_groups import PeerLostError, Store
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.ranks.machines import Machines, outlast_leader
from baton_engine.ranks.processes import (
    LOST_PEER_STATUS,
    connect,
    open_meeting_point,
    start_followers,
)
from baton_engine.worker.engine import Engine
from baton_kernels import Ops

log = logging.getLogger(__name__)

Endpoint = TypeVar("Endpoint")  # what the worker shows the mesh, of which the engine knows nothing

_LAST_WORDS_SECONDS = 1
_FROZEN_SECONDS = 4


class _FollowerEnded(WorkerFailure):
    """Perhaps only because another rank did."""


async def run_worker(
    settings: Settings,
    role: Role,
    drain: Drain,
    open_endpoint: Callable[[Settings, Role, Drain], AbstractAsyncContextManager[Endpoint]],
    serve: Callable[[Engine, Endpoint], Awaitable[None]],
) -> None:
    """Run this machine's ranks, and `serve` their engine if rank 0 is among them."""
    use_one_heap()
    if settings.node_rank > 0:
        try:
            return await _run_ranks(settings, role, partial(outlast_leader, drain))
        except WorkerFailure:
            if drain.has_begun:
                return None  # the leader has drained, and gone
            raise
    async with open_endpoint(settings, role, drain) as endpoint:
        lead = partial(_lead, drain, lambda engine: serve(engine, endpoint))
        return await _run_ranks(settings, role, lead)


async def _run_ranks(
    settings: Settings,
    role: Role,
    job: Callable[[EngineConfig, Ops, Store | None], Awaitable[None]],
) -> None:
    config, ops = await asyncio.to_thread(preflight, settings, role)
    if not is_child():  # or the launcher has given them
        for notice in settings.notices(on_gpu=config.device.type == "cuda"):
            log.info("%s", notice)
    leads = settings.node_rank == 0
    store = open_meeting_point(settings) if leads and config.layout.ranks > 1 else None
    meeting_point = join_address(store.host, store.port) if store else settings.dist_init_addr
    async with AsyncExitStack() as stack:
        followers = start_followers(settings, role, meeting_point or "")
        for follower in followers:
            stack.push_async_callback(follower.stop)
        try:
            await first_of(*map(_fail_with, followers), job(config, ops, store))
        except (RuntimeError, WorkerFailure) as error:
            await _blame(followers, error)


async def _lead(
    drain: Drain,
    serve: Callable[[Engine], Awaitable[None]],
    config: EngineConfig,
    ops: Ops,
    store: Store | None,
) -> None:
    engine = await asyncio.to_thread(_load, config, ops, store)
    if type(ops) is Ops:
        log.warning("the CPU kernels were not built, so this is slow; install a C++ compiler first")
    if engine.context_length < config.context_limit:
        log.info(
            "the KV cache holds %d tokens; --max-total-tokens changes that", engine.context_length
        )
    machines = await Machines.meet(engine.settings) if engine.settings.nnodes > 1 else None
    log.info("ready on %d rank(s), with %s ops", config.layout.ranks, ops.name)
    watchers = [machines.watch(drain)] if machines else []
    await first_of(engine.run(), serve(engine), *watchers)


def _load(config: EngineConfig, ops: Ops, store: Store | None) -> Engine:
    checkpoint = open_checkpoint(config)
    thread = DeviceThread()
    topology = connect(store, config, 0, thread) if store else config.topology(0)
    leader = load_rank(config, checkpoint, ops, topology, config.settings.peer_host)
    thread.hand_over()  # to the engine's step thread
    return Engine(leader, config.fingerprint(checkpoint.digest()))


async def _fail_with(follower: Child) -> NoReturn:
    cause = await first_of(follower.wait(), _frozen(follower))
    raise _FollowerEnded(f"{follower.name}: {cause}")


async def _frozen(follower: Child) -> str:
    """Much sooner than the watchdog, which must allow for the longest step."""
    seconds = 0
    while seconds < _FROZEN_SECONDS:
        await asyncio.sleep(1)
        seconds = seconds + 1 if follower.is_stopped else 0
    return f"stopped for {seconds} s"


async def _blame(followers: list[Child], error: Exception) -> NoReturn:
    """A lost rank makes every other fail too, so look for the one that was first."""
    if followers:
        await asyncio.sleep(_LAST_WORDS_SECONDS)
    for follower in followers:
        if follower.is_stopped:
            raise WorkerFailure(f"{follower.name} is frozen: {error}") from None
    ended = [follower for follower in followers if not follower.running]
    culprit = next((each for each in ended if each.exit_status != LOST_PEER_STATUS), None)
    if culprit:
        raise WorkerFailure(f"{culprit.name}: {await culprit.wait()}") from None
    if isinstance(error, PeerLostError | _FollowerEnded):
        raise WorkerFailure(f"another of this worker's ranks is gone: {error}") from None
    raise error
