"""Adds a worker's KV transfers to its plans, and tells its schedulers what came of them."""

import time
from collections.abc import Callable

from baton_core.generation import Tier
from baton_core.layout import Layout
from baton_engine.connector.links import LinkTable
from baton_engine.connector.receiving import Recvs
from baton_engine.connector.sending import SendBudget, Sends, SendState
from baton_engine.connector.tiers import Tiers
from baton_engine.handoff.limits import SEND_BUDGET_BYTES as SEND_BUDGET_BYTES
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_engine.scheduling.scheduler import ScheduledBatch, Scheduler
from baton_engine.scheduling.sequence import Sequence


class KVConnector:
    def __init__(
        self,
        schedulers: list[Scheduler],
        layout: Layout,
        page_bytes: list[int],
        chunk_bytes: int,
        wake: Callable[[], None],
        tiers: Tiers | None = None,
    ) -> None:
        """`wake` asks for a step. The bytes are a rank's: of each group's page, and of a chunk."""
        self.links = LinkTable(wake)
        self.tiers = tiers
        self.kv_bytes = 0  # sent or received since the start
        self._layout = layout
        # A link gets half of this, which must hold what one step computes.
        self._budget_bytes = max(SEND_BUDGET_BYTES, 2 * chunk_bytes)
        self._recvs = [Recvs(scheduler, wake) for scheduler in schedulers]
        self._sends = [Sends(scheduler, page_bytes) for scheduler in schedulers]

    @property
    def is_busy(self) -> bool:
        """Whether a step will soon have news, even with nothing to compute."""
        is_sending = any(sends.active for sends in self._sends)
        is_receiving = any(recvs.is_active for recvs in self._recvs)
        awaits_disks = self.tiers is not None and self.tiers.awaits_reports
        return is_sending or is_receiving or awaits_disks or self.links.is_busy

    @property
    def has_pages_to_deliver(self) -> bool:
        """To another worker or to a tier, which would lack them if this worker ended now."""
        return bool(self.links.unsent_bytes or (self.tiers and self.tiers.is_writing))

    def offer_tiers(self, sequence: Sequence, evict_to: Tier | None) -> None:
        if self.tiers:
            self.tiers.offer(sequence, evict_to)

    def send(self, sequence: Sequence, state: SendState) -> None:
        """Send a queued sequence's pages as they fill, and end it when all have gone."""
        self._sends[sequence.dp_rank].start(sequence, state)

    def cancel(self, sequence: Sequence) -> None:
        self._recvs[sequence.dp_rank].cancel(sequence)
        self._sends[sequence.dp_rank].active.pop(sequence, None)
        if self.tiers:
            self.tiers.cancel(sequence)

    def before_scheduling(self) -> None:
        if self.tiers:
            self.tiers.before_scheduling()

    def add_to(self, plan: StepPlan, batches: list[ScheduledBatch]) -> None:
        self.links.add_to(plan)
        for batch, recvs, sends in zip(batches, self._recvs, self._sends, strict=True):
            recvs.add_to(batch)
            plan.awaits_pages |= recvs.awaits_pages
            if sends.active:
                sends.add_to(batch.plan, SendBudget(self._budget_bytes, self.links))
        if self.tiers:
            self.tiers.add_to(plan)

    def apply(self, plan: StepPlan, reports: list[RankReport], planned_at: float) -> None:
        if self.tiers:
            self.tiers.apply(plan, reports, time.monotonic() - planned_at)
        self.kv_bytes = sum(report.kv_bytes for report in reports)
        self.links.apply(reports)
        for replica in range(self._layout.dp_size):
            own = [reports[rank] for rank in self._layout.replica_ranks(replica)]
            self._recvs[replica].apply(own, planned_at)
            self._sends[replica].apply()
