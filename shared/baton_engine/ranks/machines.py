"""The machines of one worker, which fail as one and drain as one.

A collective cannot tell a partition from a long step, so each machine also hosts a store, and polls
every other's. A store answers from a native thread, however busy its process is.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import NoReturn, Self

from baton_core.errors import WorkerFailure
from baton_core.network import join_address, local_host_towards, split_address, until_listening
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.process_groups import Store, host_store, join_store

_LOADED = "loaded"  # the leader's key at the ranks' meeting point
_DRAINING = "draining"  # a key in a machine's own store
_POLL_SECONDS = 0.5
# Silence is counted in polls, so a machine that was itself held up blames no other.
_SILENT_POLLS = 10
_MEETING_PATIENCE = timedelta(minutes=1)


class Machines:
    """This machine's store, and its connections to the others'."""

    def __init__(self, meeting_point: Store, settings: Settings) -> None:
        """Blocks until every machine has come."""
        self._own = host_store(local_host_towards(meeting_point.host))
        own_address = join_address(self._own.host, self._own.port)
        meeting_point.set(f"machine {settings.node_rank}", own_address)
        self._others = {
            rank: join_store(meeting_point.get(f"machine {rank}").decode(), _MEETING_PATIENCE)
            for rank in range(settings.nnodes)
            if rank != settings.node_rank
        }

    @classmethod
    async def meet(cls, settings: Settings) -> Self:
        """The leader calls this once it has loaded, and the other machines wait for that."""
        address = settings.dist_init_addr or ""
        await until_listening(*split_address(address), _POLL_SECONDS)
        try:
            meeting_point = await asyncio.to_thread(join_store, address, _MEETING_PATIENCE)
            if settings.node_rank == 0:
                meeting_point.set(_LOADED, "yes")
            while not await asyncio.to_thread(meeting_point.check, [_LOADED]):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            return await asyncio.to_thread(cls, meeting_point, settings)
        except RuntimeError as error:
            raise WorkerFailure(f"this worker's machines could not meet: {error}") from None

    def ask_to_drain(self) -> None:
        self._own.set(_DRAINING, "yes")

    async def watch(self, drain: Drain) -> NoReturn:
        """Drain when another machine asks to. Raises `WorkerFailure` when one is lost."""
        await first_of(*(_watch(rank, store, drain) for rank, store in self._others.items()))


async def outlast_leader(drain: Drain, config: EngineConfig, *_: object) -> None:
    """On the other machines, whose ranks the leader needs until it has drained."""
    machines = await first_of(Machines.meet(config.settings), drain.begun())
    if machines is None:
        return  # the leader is absent or still loading, and so has nothing to finish

    async def until_drained() -> None:
        await drain.begun()
        machines.ask_to_drain()
        await asyncio.sleep(drain.seconds)

    await first_of(machines.watch(drain), until_drained())


async def _watch(rank: int, store: Store, drain: Drain) -> NoReturn:
    thread = ThreadPoolExecutor(1, f"machine {rank}")  # the shared pool may be busy for long
    while True:
        answer = asyncio.wrap_future(thread.submit(store.check, [_DRAINING]))
        try:
            if await first_of(answer, _fail_after_silence(rank)):
                drain.follow()
        except RuntimeError:
            raise WorkerFailure(f"machine {rank} of this worker is gone") from None
        await asyncio.sleep(_POLL_SECONDS)


async def _fail_after_silence(rank: int) -> NoReturn:
    for _ in range(_SILENT_POLLS):
        await asyncio.sleep(_POLL_SECONDS)
    seconds = _SILENT_POLLS * _POLL_SECONDS
    raise WorkerFailure(f"machine {rank} of this worker has not answered for {seconds:g} s")
