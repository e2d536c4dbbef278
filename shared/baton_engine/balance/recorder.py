"""Reads the ranks' counts of their experts' tokens, for the worker's status and for its record."""

import asyncio
import time
from collections import deque

import numpy as np

from baton_engine.config.engine_config import EngineConfig
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_proto.v1.worker_pb2 import WorkerStatus

# A reading waits for the device, which matters less in a step that computes nothing.
_BUSY_READ_SECONDS = 5.0
_IDLE_READ_SECONDS = 1.0


class ExpertRecorder:
    """The ranks' counters only rise, so a record is the difference between two readings."""

    def __init__(self, config: EngineConfig, has_work: asyncio.Event) -> None:
        self.has_experts = bool(config.expert_slots)
        self.is_counting = self.has_experts and config.settings.counts_experts
        self._config = config
        self._has_work = has_work
        self._waiting: list[asyncio.Event] = []  # for a step that is not yet planned
        self._inflight: deque[list[asyncio.Event]] = deque()
        self._asked_at = 0.0
        self._is_stale = False
        self._status = WorkerStatus()
        # Readings, each of [layers with experts, ranks, a rank's slots].
        self._latest = np.zeros(0, dtype=np.int64)
        self._at_ready = self._latest  # holds the tokens of the warm-up
        self._at_start = self._latest
        self._at_stop: np.ndarray | None = None

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def status(self) -> WorkerStatus:
        """The fields that describe the experts, as of the latest reading."""
        return self._status

    def add_to(self, plan: StepPlan) -> None:
        """For every plan that runs, and no other."""
        if not self.is_counting:
            return
        self._is_stale |= plan.computes
        period = _BUSY_READ_SECONDS if plan.computes else _IDLE_READ_SECONDS
        is_due = self._is_stale and time.monotonic() >= self._asked_at + period
        if is_due or self._waiting or plan.reports_expert_counts:
            plan.reports_expert_counts = True
            self._inflight.append(self._waiting)
            self._waiting = []
            self._asked_at = time.monotonic()
            self._is_stale = False

    def apply(self, plan: StepPlan, reports: list[RankReport]) -> None:
        if not plan.reports_expert_counts:
            return
        layers = self._config.expert_slots
        counts = [[report.expert_counts[layer] for report in reports] for layer in layers]
        self._latest = np.array(counts, dtype=np.int64)
        if not self._at_ready.size:
            self._at_ready = self._latest
            self._at_start = self._latest
        self._update_status()
        for waiter in self._inflight.popleft():
            waiter.set()

    async def start(self) -> None:
        await self._read()
        self._at_start = self._latest
        self._at_stop = None
        self._update_status()

    async def stop(self) -> None:
        await self._read()
        if self._at_stop is None:
            self._at_stop = self._latest

    async def dump(self) -> np.ndarray:
        """[layers, experts]: the tokens in the record."""
        await self._read()
        end = self._latest if self._at_stop is None else self._at_stop
        model = self._config.model
        depth = model.num_hidden_layers + self._config.settings.uses_draft_layer
        tokens = np.zeros((depth, model.expert_count), dtype=np.int64)
        placement = self._config.expert_slots.items()
        for (layer, experts), by_slot in zip(placement, end - self._at_start, strict=True):
            np.add.at(tokens[layer], list(experts), by_slot.ravel())
        return tokens

    async def _read(self) -> None:
        is_read = asyncio.Event()
        self._waiting.append(is_read)
        self._has_work.set()
        await is_read.wait()

    def _update_status(self) -> None:
        totals = (self._latest - self._at_ready).sum(axis=(0, 2))
        self._status = WorkerStatus(rank_expert_tokens=totals.tolist())
        by_rank = (self._latest - self._at_start).sum(axis=2)  # [layers, ranks]
        if by_rank.any():  # each layer waits for its own busiest rank
            self._status.expert_imbalance = by_rank.max(axis=1).sum() / by_rank.mean(axis=1).sum()
