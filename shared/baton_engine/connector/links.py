"""The leader's view of its ranks' links to other workers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton_engine.scheduling.plan import LinkSpec, RankReport, StepPlan, Transport


class LinkState:
    def __init__(self) -> None:
        self.is_connected = asyncio.Event()  # every rank has reached its peers
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.unsent_bytes = 0  # on the rank that has the most
        self.is_busy = False


class LinkTable:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.states: dict[str, LinkState] = {}
        self._wake = wake
        self._opening: list[LinkSpec] = []
        self._closing: list[str] = []
        self._transports: list[Transport] = []
        self._has_reports = asyncio.Event()

    @property
    def unsent_bytes(self) -> int:
        return sum(state.unsent_bytes for state in self.states.values())

    @property
    def has_work(self) -> bool:
        """Whether a link is connecting or sending, which it does only during steps."""
        states = self.states.values()
        return any(state.unsent_bytes or not state.is_connected.is_set() for state in states)

    @property
    def is_busy(self) -> bool:
        return any(state.is_busy for state in self.states.values())

    async def transports(self) -> list[Transport]:
        """Those of all ranks, which the first step reports."""
        if not self._has_reports.is_set():
            self._wake()
            await self._has_reports.wait()
        return self._transports

    @contextmanager
    def open(self, link: LinkSpec) -> Iterator[LinkState]:
        """Keep the ranks' ends of a link open for the block."""
        self.states[link.id] = LinkState()
        self._opening.append(link)
        self._wake()
        try:
            yield self.states[link.id]
        finally:
            del self.states[link.id]
            self._closing.append(link.id)
            self._wake()

    def add_to(self, plan: StepPlan) -> None:
        plan.open_links = self._opening
        plan.close_links = self._closing
        self._opening = []
        self._closing = []
        plan.awaits_pages |= self.has_work

    def apply(self, reports: list[RankReport]) -> None:
        self._transports = [report.transport for report in reports]
        self._has_reports.set()
        for link, state in self.states.items():
            if link not in reports[0].links:
                continue  # it is newer than this step
            ranks = [report.links[link] for report in reports]
            state.unsent_bytes = max(rank.unsent_bytes for rank in ranks)
            state.is_busy = any(rank.is_busy for rank in ranks)
            if all(rank.is_connected for rank in ranks):
                state.is_connected.set()
            failure = next((rank.failure for rank in ranks if rank.failure), None)
            if failure and not state.failure.done():
                state.failure.set_result(failure)
