"""The leader's view of its ranks' links to other workers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton_engine.scheduling.plan import LinkSpec, RankReport, StepPlan


class LinkState:
    def __init__(self) -> None:
        self.is_connected = asyncio.Event()  # every rank has reached its peers
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.unsent_bytes = 0  # on the rank that has the most


class LinkTable:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.states: dict[str, LinkState] = {}
        self._wake = wake
        self._opening: list[LinkSpec] = []
        self._closing: list[str] = []

    @property
    def unsent_bytes(self) -> int:
        return sum(state.unsent_bytes for state in self.states.values())

    @property
    def is_busy(self) -> bool:
        """Whether the ranks' threads are at work, so that their next report will have news."""
        states = self.states.values()
        return any(state.unsent_bytes or not state.is_connected.is_set() for state in states)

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

    def apply(self, reports: list[RankReport]) -> None:
        for link, state in self.states.items():
            if link not in reports[0].links:
                continue  # it is newer than this step
            ranks = [report.links[link] for report in reports]
            state.unsent_bytes = max(rank.unsent_bytes for rank in ranks)
            if all(rank.is_connected for rank in ranks):
                state.is_connected.set()
            failure = next((rank.failure for rank in ranks if rank.failure), None)
            if failure and not state.failure.done():
                state.failure.set_result(failure)
