"""The transfers that take one replica's pages to other workers, as the steps fill them."""

from collections import Counter
from dataclasses import dataclass, field

from baton_engine.connector.links import LinkTable
from baton_engine.scheduling.plan import KVSend, ReplicaPlan
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Phase, Sequence


@dataclass
class SendState:
    """Where a sequence's pages from `first_page` on are to go, and how far that has come."""

    link: str
    transfer: int
    dp_rank: int  # of the receiving worker
    first_page: int
    planned: Counter[int] = field(default_factory=Counter)  # pages, by cache group
    sent: int = 0  # pages in all groups, whose steps have ended without NaN
    is_all_planned: bool = False


class SendBudget:
    """Bounds the copies that wait on a rank for their peers.

    A link may take half of what the other links leave, so a slow peer never stalls the rest.
    """

    def __init__(self, total_bytes: int, links: LinkTable) -> None:
        self.exhausted: set[str] = set()  # links with pages that have to wait
        self._total_bytes = total_bytes
        self._unsent = Counter({link: state.unsent_bytes for link, state in links.states.items()})

    def take(self, link: str, pages: int, page_bytes: int) -> int:
        """How many of that many pages may go now."""
        own = self._unsent[link]
        others = self._unsent.total() - own
        room = (self._total_bytes - others) // 2 - own
        least = 0 if own else 1
        taken = min(pages, max(room // page_bytes, least))
        self._unsent[link] += taken * page_bytes
        if taken < pages:
            self.exhausted.add(link)
        return taken


class Sends:
    def __init__(self, scheduler: Scheduler, page_bytes: list[int]) -> None:
        """`page_bytes` are those of a rank, for each cache group."""
        self.active: dict[Sequence, SendState] = {}
        self._scheduler = scheduler
        self._page_bytes = page_bytes
        self._exhausted_links: set[str] = set()

    def start(self, sequence: Sequence, send: SendState) -> None:
        self.active[sequence] = send
        sequence.is_held_back = send.link in self._exhausted_links

    def add_to(self, plan: ReplicaPlan, budget: SendBudget) -> None:
        for sequence, send in self.active.items():
            if sequence.phase is Phase.RUNNING:
                plan.sends += self._next_sends(sequence, send, budget)
        # A slow peer's prompts would otherwise fill the KV cache with pages that cannot leave.
        self._exhausted_links = budget.exhausted
        for sequence, send in self.active.items():
            sequence.is_held_back = send.link in self._exhausted_links

    def apply(self) -> None:
        """Call it after the scheduler's own. A worker that sends does not overlap its steps."""
        for sequence, send in self.active.items():
            if sequence.phase is not Phase.RUNNING:
                continue
            has_news = send.sent < send.planned.total()
            send.sent = send.planned.total()
            if send.is_all_planned:
                self._scheduler.end(sequence)
            elif has_news:
                sequence.on_change()

    def _next_sends(self, sequence: Sequence, send: SendState, budget: SendBudget) -> list[KVSend]:
        kv = self._scheduler.kv
        is_computed = sequence.scheduled == sequence.goal
        cached = send.first_page * kv.page_size
        send.is_all_planned = is_computed
        sends = []
        for index, group in enumerate(kv.groups):
            wanted = group.pages_to_load(cached, sequence.goal, kv.page_size)
            filled = sequence.scheduled // group.page_tokens(kv.page_size)
            end = wanted.stop if is_computed else filled
            offset = send.planned[index]
            ready = sequence.page_tables[index].between(wanted.start + offset, end)
            pages = ready[: budget.take(send.link, len(ready), self._page_bytes[index])]
            send.planned[index] += len(pages)
            send.is_all_planned &= len(pages) == len(ready)
            if pages:
                sends.append(KVSend(send.link, send.dp_rank, send.transfer, index, offset, pages))
        return sends
