"""One rank: its shard of the model and the KV cache, and its part in each step."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import torch
from msgspec import msgpack
from torch.profiler import record_function

from baton_core.heap import release_heap
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.devices import CPU, Marker, using
from baton_engine.distributed.topology import Topology
from baton_engine.handoff.receiver import KVReceiver
from baton_engine.handoff.sender import KVSender
from baton_engine.handoff.transports import HOST_ONLY, transport_of
from baton_engine.models.decoder import Decoder
from baton_engine.ranks.profiler import RankProfiler
from baton_engine.ranks.startup import start_runner
from baton_engine.scheduling.plan import (
    GrammarMasks,
    Masks,
    ProfileReport,
    RankReport,
    ReplicaPlan,
    StepPlan,
)
from baton_engine.step.graphs import GraphCapturer
from baton_engine.step.runner import Step
from baton_engine.tiers.rank_tiers import RankTiers

Command = StepPlan | GrammarMasks

_LEADER = 0
_BULKY_TOKENS = 256
_COMMANDS = msgpack.Decoder(Command)
_REPORTS = msgpack.Decoder(list[RankReport])


@dataclass
class _Inflight:
    plan: StepPlan
    step: Step | None  # None if no replica has anything to compute
    launched: Marker | None = None  # behind its last kernel
    profile: ProfileReport | None = None


class Rank:
    """Rank 0 leads: it holds the schedulers, and hands each command to the others."""

    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        topology: Topology,
        model: Decoder,
        cache: KVCache,
        host: str,
        capturer: GraphCapturer | None = None,
        tiers: RankTiers | None = None,
    ) -> None:
        self.config = config
        self.topology = topology
        self.model = model
        self.cache = cache
        self.tiers = tiers
        self.context_length = config.context_length(cache.pages, cache.groups)
        capturer = capturer or GraphCapturer(config.device)
        self.runner = start_runner(config, topology, model, cache, capturer)
        side = KVSender if config.role == "prefill" else KVReceiver
        patience = timedelta(seconds=config.settings.watchdog_timeout)
        self.handoff = side(cache, topology.rank, host, patience)
        topology.world.while_waiting = self.handoff.poll_until
        is_host_only = config.settings.kv_transfer == "host"
        self._transport = HOST_ONLY if is_host_only else transport_of(config.device)
        self._replica = topology.layout.replica_of(topology.rank)
        self._profiler = RankProfiler(topology.rank, config.device)
        self._inflight: list[_Inflight] = []  # oldest first; at most two

    def lead(self, command: Command) -> list[list[RankReport]]:
        """Run a command on every rank. Returns all ranks' reports for each step that finished."""
        world = self.topology.world
        if world.size == 1:
            return [[report] for report in self.execute(command)]
        world.exchange([b"", *[msgpack.encode(command)] * (world.size - 1)])
        own = self.execute(command)
        _, *others = world.exchange([b""] * world.size)
        by_rank = [own, *map(_REPORTS.decode, others)]
        return [list(reports) for reports in zip(*by_rank, strict=True)]

    def follow(self) -> None:
        """Sleep until the leader has a command, and do this rank's part of it."""
        world = self.topology.world
        messages = [b""] * world.size
        command = _COMMANDS.decode(world.exchange(messages)[_LEADER])
        reports = self.execute(command)
        if self.topology.replica.rank > 0:
            for report in reports:
                report.outputs = []  # the replica's first rank reports the same
        messages[_LEADER] = msgpack.encode(reports)
        world.exchange(messages)

    @torch.inference_mode()
    def execute(self, command: Command) -> list[RankReport]:
        """Launch what the command allows, and finish every step but one that stays in flight."""
        self.handoff.thread.check()
        with using(self.config.device):
            if isinstance(command, GrammarMasks):
                self._sample(command.replicas[self._replica])
                stays_in_flight = self._inflight[-1].plan.overlaps
            else:
                self._forward(command)
                if not command.awaits_masks:
                    self._sample({})
                stays_in_flight = command.awaits_masks or command.overlaps
            kept = self._inflight[-1:] if stays_in_flight else []
            finishing = self._inflight[:-1] if stays_in_flight else self._inflight
            self._inflight = kept
            return [self._finish(inflight) for inflight in finishing]

    def _forward(self, plan: StepPlan) -> None:
        own = plan.replicas[self._replica]
        profile = self._profiler.execute(plan.profile) if plan.profile else None
        if self.tiers:
            self.tiers.begin_step(plan)
        for link in plan.open_links:
            self.handoff.open(link)
        for link_id in plan.close_links:
            self.handoff.close(link_id)
        self.runner.update(own)
        self.handoff.begin_step(own)
        with self.cache.telling(self._on_layer_written), self._profiled("forward", plan):
            step = self.runner.forward(plan, own.segments) if plan.computes else None
        self._inflight.append(_Inflight(plan, step, profile=profile))

    def _profiled(self, name: str, plan: StepPlan) -> AbstractContextManager[object]:
        """Names a part of the step in a profile. The CPU's kernels do not show there."""
        if not (self._profiler.is_running and plan.computes):
            return nullcontext()
        segments = plan.replicas[self._replica].segments
        tokens = sum(len(segment.tokens) for segment in segments)
        return record_function(f"{name}: {len(segments)} requests, {tokens} tokens")

    def _on_layer_written(self, prefix: str) -> None:
        if self.handoff.links:
            self.handoff.on_layer_written(prefix)

    def _sample(self, masks: Masks) -> None:
        """The last pages leave only now, since a draft layer writes its KV while sampling."""
        inflight = self._inflight[-1]
        plan = inflight.plan
        own = plan.replicas[self._replica]
        if inflight.step:
            with self._profiled("sample", plan):
                inflight.step.sample(masks)
            inflight.launched = Marker(self.config.device)
        is_idle = not any(each.step for each in self._inflight)
        may_wait = plan.awaits_pages and is_idle
        self.handoff.end_step(own, may_wait=may_wait)
        if self.tiers:
            self.tiers.end_step(may_wait=may_wait)
        if self.config.device == CPU and _frees_much_memory(own):
            release_heap()

    def _finish(self, inflight: _Inflight) -> RankReport:
        handoff = self.handoff
        if inflight.launched:
            handoff.poll_until(inflight.launched)
        report = RankReport(
            outputs=inflight.step.finish() if inflight.step else [],
            received=handoff.pages_in_place(),
            links=handoff.link_reports(),
            kv_bytes=handoff.kv_bytes,
            transport=self._transport,
            profile=inflight.profile,
        )
        if self.tiers:
            self.tiers.add_to(report)
        if inflight.plan.reports_expert_counts:
            counts = self.model.expert_counts
            report.expert_counts = {layer: counts[layer].tolist() for layer in counts}
        return report


def _frees_much_memory(plan: ReplicaPlan) -> bool:
    """That of activations, or of the chunks that a transfer has brought."""
    tokens = sum(len(segment.tokens) for segment in plan.segments)
    return tokens >= _BULKY_TOKENS or bool(plan.ended_recvs)
