"""Real workers inside the test's process: gRPC and the hand-off as usual, ranks on threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from baton_core.endpoint import WorkerEndpoint
from baton_core.generation import Delta, GenerationRequest, Sampling
from baton_core.network import LOOPBACK
from baton_core.process import Drain
from baton_core.rpc import open_channel
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_core.wire import delta_from_wire, request_to_wire
from baton_decode import service as decode_service
from baton_decode.grammars.compiler import Compiler
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.scheduling.plan import StepPlan
from baton_engine.worker.engine import Engine
from baton_prefill import service as prefill_service
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.decode_pb2_grpc import DecodeStub
from baton_proto.v1.worker_pb2 import StatusRequest
from baton_proto.v1.worker_pb2_grpc import WorkerStub
from tests.support.threads import ThreadGroups
from tests.support.waiting import eventually

DEFAULTS = {
    "device": "cpu",
    "dtype": "float32",
    "cpu_threads": 1,
    "page_size": 4,
    "max_total_tokens": 2048,
    "min_handoff_tokens": 2,
}
GREEDY = Sampling(temperature=0)


class LazyCompiler(Compiler):
    async def warm_up(self):
        """Few tests have a grammar, and its server takes longer to start than their workers."""


decode_service.Compiler = LazyCompiler


def settings_for(model, **flags):
    return Settings.load(model_path=str(model), **DEFAULTS | flags)


def generation(prompt, max_tokens=8, sampling=GREEDY, **options):
    return GenerationRequest("test", prompt, max_tokens, sampling, **{"logprobs": 2} | options)


def checked(group, thread):
    """Its collectives refuse a second thread, as those of a process group do."""

    def run(collective, x, *counts):
        thread.check_collective(x)
        return collective(x, *counts)

    for name in "all_gather", "all_to_all", "all_reduce_":
        setattr(group, name, partial(run, getattr(group, name)))
    return group


class Worker:
    def __init__(self, settings, role, ops=None, as_on_gpu=False):
        """Every KV cache starts full of NaN, so that reading what nobody wrote shows.

        `as_on_gpu` pads decode steps to fixed shapes and plans each before the last has finished.
        """
        self.role = role
        self.commands = []  # all that the ranks were given
        self.before_step = lambda command: None  # runs on the step thread, and may hold it up
        self.is_stopping = threading.Event()
        self._groups = ThreadGroups()
        self._is_stepping = threading.Lock()
        config, _ = preflight(settings, role)
        if as_on_gpu and role == "decode":
            overlaps = not config.proposer.runs_on_host
            config = replace(config, graph_batch_sizes=(1, 4), overlaps=overlaps)
        checkpoint = open_checkpoint(config)

        def load(index):
            thread, join = DeviceThread(), self._groups.connect(index)
            topology = config.topology(index, lambda members: checked(join(members), thread))
            own_ops = ops or preflight(settings, role)[1]
            rank = load_rank(config, checkpoint, own_ops, topology, LOOPBACK)
            thread.hand_over()
            rank.handoff.thread = thread
            return rank

        with ThreadPoolExecutor(config.layout.ranks) as pool:
            self.ranks = list(pool.map(load, range(config.layout.ranks)))
        for rank in self.ranks:
            fill_with_nan(rank.cache)
        self._lead = self.ranks[0].lead
        self.ranks[0].lead = self._observed_lead
        self.engine = Engine(self.ranks[0], config.fingerprint(checkpoint.digest()))

    @property
    def plans(self):
        return [command for command in self.commands if isinstance(command, StepPlan)]

    @property
    def segments(self):
        return [each for plan in self.plans for own in plan.replicas for each in own.segments]

    def _observed_lead(self, command):
        self.before_step(command)
        self.commands.append(command)
        with self._is_stepping:
            return [] if self.is_stopping.is_set() else self._lead(command)

    async def __aenter__(self):
        self.drain = Drain(self.engine.settings.drain_timeout)
        self.endpoint = WorkerEndpoint(self.engine.settings, self.role, self.drain)
        self._followers = [
            threading.Thread(target=self._follow, args=[rank], daemon=True)
            for rank in self.ranks[1:]
        ]
        for follower in self._followers:
            follower.start()
        self.task = asyncio.create_task(self._serve())
        self.channel = open_channel(self.endpoint.identity.address, self.endpoint.trust.tls)
        await first_of(self.channel.channel_ready(), asyncio.shield(self.task))
        return self

    async def _serve(self):
        service = prefill_service if self.role == "prefill" else decode_service
        async with self.endpoint:
            await first_of(self.engine.run(), service.serve_engine(self.engine, self.endpoint))

    async def __aexit__(self, *_):
        await self.channel.close()
        await self.stop()

    async def stop(self):
        self.task.cancel()
        self.is_stopping.set()
        try:
            with suppress(asyncio.CancelledError):
                await self.task
        finally:
            self._groups.close()
            for follower in self._followers:
                follower.join()
            with self._is_stepping:
                for rank in self.ranks:  # as the end of a process would
                    rank.handoff.thread.hand_over()
                    rank.handoff.thread.check()  # fails the test if two threads ever called
                    for link in list(rank.handoff.links):
                        rank.handoff.close(link)

    @property
    def status(self):
        status = self.engine.status()
        status.MergeFrom(self.endpoint.identity)
        return status

    async def announced_status(self):
        """As a router hears it, with the fields that the service adds."""
        metadata = self.endpoint.trust.metadata
        return await WorkerStub(self.channel).Status(StatusRequest(), metadata=metadata)

    def _follow(self, rank):
        try:
            with suppress(threading.BrokenBarrierError):
                while True:
                    rank.follow()
        finally:
            self._groups.close()


@dataclass
class Pair:
    """A decode worker, and the prefill worker that its requests name, if any."""

    prefill: Worker | None
    decode: Worker
    prefill_dp_rank: int | None = None

    @property
    def workers(self):
        return [worker for worker in (self.prefill, self.decode) if worker]

    def call(self, request):
        peer = self.prefill and self.prefill.endpoint.identity
        named = peer and PrefillPeer(id=peer.id, address=peer.address, dp_rank=self.prefill_dp_rank)
        return DecodeStub(self.decode.channel).Generate(
            request_to_wire(request, named), metadata=self.decode.endpoint.trust.metadata
        )

    async def generate(self, request):
        """All the deltas of a request, as one."""
        whole = Delta()
        async for message in self.call(request):
            whole.extend(delta_from_wire(message))
        return whole

    async def generate_all(self, requests):
        return await asyncio.gather(*map(self.generate, requests))

    async def generate_together(self, requests):
        """The decode worker takes no step until all are queued, so that they compete for it."""
        are_queued = threading.Event()
        self.decode.before_step = lambda command: are_queued.wait(60)
        replies = asyncio.ensure_future(self.generate_all(requests))
        await eventually(lambda: self.decode.engine.request_count == len(requests))
        are_queued.set()
        return await replies

    async def until_idle(self):
        await until_idle(self.workers)


async def until_idle(workers):
    """Until none that is still up has a request or holds a page."""

    def is_idle(worker):
        return worker.task.done() or not (worker.engine.request_count or worker.status.pages_in_use)

    await eventually(lambda: all(map(is_idle, workers)))


@asynccontextmanager
async def running(*workers):
    """On leaving, checks that no page is still held."""
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(worker) for worker in workers]
        await until_idle(workers)


@asynccontextmanager
async def workers(model, ops=None, prefill_flags=None, as_on_gpu=False, **flags):
    settings = settings_for(model, **flags)
    prefill = None
    if settings.prefill_workers:
        own = settings_for(**{"model": model} | flags | (prefill_flags or {}))
        prefill = Worker(own, "prefill", ops)
    pair = Pair(prefill, Worker(settings, "decode", ops, as_on_gpu))
    async with running(*pair.workers):
        yield pair


def fill_with_nan(cache):
    for buffer in cache.shard:
        for part in (cache[buffer].values, cache[buffer].scales):
            if part is not None:
                part.view(torch.uint8).fill_(0xFF)
