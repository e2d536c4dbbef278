"""One rank: its share of the model and the cache, and its part in each step."""

import logging
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
from msgspec import msgpack

from baton_core.heap import release_heap
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.devices import CPU, using
from baton_engine.distributed.topology import Topology
from baton_engine.handoff.ports import ReceivingPort, SendingPort
from baton_engine.models.decoder import Decoder
from baton_engine.scheduling.plan import Plan, ReplicaPlan, Report
from baton_engine.step.graphs import FixedStep, Recorder
from baton_engine.step.passes import Passes
from baton_engine.step.runner import Runner

log = logging.getLogger(__name__)

_LEADER = 0
_BULKY_TOKENS = 256


class Rank:
    """Rank 0 leads: it holds the schedulers, and hands each plan to the others."""

    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        topology: Topology,
        model: Decoder,
        cache: KVCache,
        host: str,
        recorder: Recorder | None = None,
    ) -> None:
        settings = config.settings
        self.config, self.topology, self.model, self.cache = (
            config,
            topology,
            model,
            cache,
        )
        passes = Passes(model, cache, topology, config.draft_steps, config.most_running)
        recorder = recorder or Recorder(config.device)
        width = settings.draft_length + 1
        fixed_steps = [  # largest first, so that the others fit in the memory that it leaves
            FixedStep(passes, size, width, config.positions, recorder)
            for size in reversed(config.fixed_batch_sizes)
        ]
        self.runner = Runner(passes, fixed_steps[::-1])
        if fixed_steps and topology.rank == _LEADER:
            overlap = "on" if config.overlaps else "off"
            log.info("captured graphs up to batch %d; overlap is %s", fixed_steps[0].size, overlap)
        port = SendingPort if config.role == "prefill" else ReceivingPort
        self.port = port(cache, topology.rank, host, timedelta(seconds=settings.watchdog_timeout))
        self._unfinished: deque[Callable[[], Report]] = deque()

    def lead(self, plan: Plan) -> list[list[Report]]:
        """Start a step on every rank. Returns all ranks' reports for each step that finished."""
        world = self.topology.world
        if world.size == 1:
            return [[report] for report in self._step(plan)]
        world.exchange([b"", *[msgpack.encode(plan)] * (world.size - 1)])
        own = self._step(plan)
        _, *others = world.exchange([b""] * world.size)
        by_rank = [own, *(msgpack.decode(reports, type=list[Report]) for reports in others)]
        return [list(reports) for reports in zip(*by_rank, strict=True)]

    def follow(self) -> None:
        """Sleep until the leader has a plan, and do this rank's part of it."""
        world = self.topology.world
        messages = [b""] * world.size
        reports = self._step(msgpack.decode(world.exchange(messages)[_LEADER], type=Plan))
        if self.topology.replica.rank > 0:
            for report in reports:
                report.outcomes = []  # the replica's first rank reports the same
        messages[_LEADER] = msgpack.encode(reports)
        world.exchange(messages)

    @torch.inference_mode()
    def _step(self, plan: Plan) -> list[Report]:
        with using(self.config.device):
            self._unfinished.append(self._start(plan))
            finishing = len(self._unfinished) - plan.runs_ahead
            return [self._unfinished.popleft()() for _ in range(finishing)]

    def _start(self, plan: Plan) -> Callable[[], Report]:
        own, port = plan.replicas[self.topology.layout.replica_of(self.topology.rank)], self.port
        for link in plan.open_links:
            port.open(link)
        for name in plan.close_links:
            port.close(name)
        outcomes = self.runner.start(plan, own.segments)
        landed = port.move_pages(own, idle=not plan.computes)
        if self.config.device == CPU and _is_bulky(own):
            release_heap()
        return lambda: Report(
            outcomes(),
            landed,
            port.broken_links(),
            port.kv_bytes,
            port.unsent_bytes,
        )


def _is_bulky(plan: ReplicaPlan) -> bool:
    """Whether the step frees much memory: that of activations, or of parcels that have landed."""
    tokens = sum(len(segment.tokens) for segment in plan.segments)
    return tokens >= _BULKY_TOKENS or bool(plan.landings)
