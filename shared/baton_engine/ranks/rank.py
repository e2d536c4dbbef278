"""One rank: its share of the model and the cache, and its part in each step."""

from datetime import timedelta

import msgspec
import torch

from baton_engine.blueprint import Blueprint
from baton_engine.cache.storage import Cache
from baton_engine.handoff.ports import ReceivingPort, SendingPort
from baton_engine.models.decoder import Decoder
from baton_engine.plan import Plan, Report
from baton_engine.runner import Runner
from baton_engine.topology import Topology

_LEADER = 0


class Rank:
    """Rank 0 leads: it holds the schedulers, and hands each plan to the others."""

    def __init__(
        self, blueprint: Blueprint, topology: Topology, model: Decoder, cache: Cache, host: str
    ) -> None:
        settings = blueprint.settings
        self.blueprint, self.topology = blueprint, topology
        self.runner = Runner(model, cache, topology, settings.draft_length)
        port = SendingPort if blueprint.role == "prefill" else ReceivingPort
        self._port = port(cache, topology.rank, host, timedelta(seconds=settings.watchdog_timeout))

    def lead(self, plan: Plan) -> list[Report]:
        """Run a step on every rank, and return their reports in rank order."""
        world = self.topology.world
        if world.size == 1:
            return [self._step(plan)]
        world.exchange([b"", *[msgspec.msgpack.encode(plan)] * (world.size - 1)])
        own = self._step(plan)
        _, *others = world.exchange([b""] * world.size)
        return [own, *(msgspec.msgpack.decode(report, type=Report) for report in others)]

    def follow(self) -> None:
        """Sleep until the leader has a plan, and do this rank's part of it."""
        world = self.topology.world
        messages = [b""] * world.size
        report = self._step(msgspec.msgpack.decode(world.exchange(messages)[_LEADER], type=Plan))
        if self.topology.replica.rank > 0:
            report.outcomes = []  # the replica's first rank reports the same
        messages[_LEADER] = msgspec.msgpack.encode(report)
        world.exchange(messages)

    @torch.inference_mode()
    def _step(self, plan: Plan) -> Report:
        own, port = plan.replicas[self.topology.layout.replica_of(self.topology.rank)], self._port
        for link in plan.open_links:
            port.open(link)
        for name in plan.close_links:
            port.close(name)
        outcomes = self.runner.run(own.segments, draws=plan.draws) if plan.computes else []
        landed = port.move_pages(own, idle=not plan.computes)
        return Report(outcomes, landed, port.broken_links(), port.kv_bytes)
