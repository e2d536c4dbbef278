"""One replica's use of its host tier: pages are saved as they fill, and restored as a KV source."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from baton_engine.cache.hits import PageName
from baton_engine.connector.host_index import HostIndex
from baton_engine.connector.sources import Announce, RecvState
from baton_engine.scheduling.kv_manager import KVCacheManager, PageObserver
from baton_engine.scheduling.plan import KVRestore, KVSave, RankReport, ReplicaPlan
from baton_engine.scheduling.sequence import Sequence
from baton_engine.tiers.limits import SLICES_IN_FLIGHT


@dataclass(slots=True)
class _Save:
    plan: KVSave
    epoch: int
    pages: dict[PageName, bool] = field(default_factory=dict)  # whether each is of a session
    then: list[Callable[[], None]] = field(default_factory=list)


class HostSaves(PageObserver):
    """Writes through, so that evicting a page from the device never has to wait for a copy."""

    def __init__(
        self,
        kv: KVCacheManager,
        index: HostIndex,
        save_pages: list[int],
        withdraw: Callable[[list[bytes]], None],
    ) -> None:
        """`save_pages` are the most in one save, for each cache group."""
        self._kv = kv
        self._index = index
        self._save_pages = save_pages
        self._withdraw = withdraw
        self._numbers = count(1)
        self._unsaved: dict[PageName, bool] = {}  # whether each is of a session
        self._touches: list[Callable[[], None]] = []
        self._unplanned: list[KVSave] = []
        self._inflight: deque[_Save] = deque()
        kv.observer = self

    @property
    def is_busy(self) -> bool:
        return bool(self._unsaved or self._inflight or self._touches)

    def notice_filled(self, sequence: Sequence, pages: list[PageName]) -> None:
        missing = (page for page in pages if page not in self._index)
        self._unsaved |= dict.fromkeys(missing, sequence.caller.in_session)

    def notice_used(self, sequence: Sequence) -> None:
        """The tier may have evicted pages that stayed on the device, so those are saved again."""
        keys = sequence.page_keys
        hit = min(sequence.computed // self._kv.page_size, len(keys))
        if pages := self._index.lookup.pages_between(keys, 0, hit):
            self.notice_filled(sequence, pages)
            in_session = sequence.caller.in_session
            self._touches.append(partial(self._index.touch, pages, in_session=in_session))

    def notice_withdrawn(self, sequence: Sequence) -> None:
        self._withdraw(sequence.page_keys)

    def choose(self) -> None:
        """Call it before the scheduler, which may evict these pages for the same step."""
        filling: dict[int, _Save] = {}  # by group
        taken = []
        for page in self._unsaved:
            if self._is_worth_saving(page):
                if (save := self._save_with_room(page[0], filling)) is None:
                    break
                self._add_page(save, page)
            taken.append(page)
        for page in taken:
            del self._unsaved[page]
        # A prefix is marked as used once its last pages are in, or those would outlive the rest.
        if self._inflight:
            self._inflight[-1].then += self._touches
        else:
            for touch in self._touches:
                touch()
        self._touches = []

    def add_to(self, plan: ReplicaPlan) -> None:
        plan.saves = self._unplanned
        self._unplanned = []

    def apply(self, reports: list[RankReport]) -> None:
        saved = min(report.saved for report in reports)
        while self._inflight and self._inflight[0].plan.number <= saved:
            self._finish(self._inflight.popleft())

    def _is_worth_saving(self, page: PageName) -> bool:
        group, key = page
        is_known = page in self._index or page in self._index.incoming
        return not is_known and key in self._kv.pools[group] and self._index.has_room([page])

    def _save_with_room(self, group: int, filling: dict[int, _Save]) -> _Save | None:
        save = filling.get(group)
        if save and len(save.pages) < self._save_pages[group]:
            return save
        if len(self._inflight) == SLICES_IN_FLIGHT:
            return None
        save = filling[group] = _Save(KVSave(next(self._numbers), group, [], []), self._index.epoch)
        self._inflight.append(save)
        self._unplanned.append(save.plan)
        return save

    def _add_page(self, save: _Save, page: PageName) -> None:
        group, key = page
        save.pages[page] = self._unsaved[page]
        save.plan.pages.append(self._kv.pools[group][key])
        save.plan.slots.append(self._index.reserve(group))
        self._index.incoming.add(page)

    def _finish(self, save: _Save) -> None:
        index = self._index
        for (page, in_session), slot in zip(save.pages.items(), save.plan.slots, strict=True):
            index.incoming.remove(page)
            if save.epoch == index.epoch:
                index.publish(page, slot)
                index.on_use([page], in_session)
            index.release(save.plan.group, [slot], in_session=in_session)
        for touch in save.then:
            touch()


class HostSource:
    computes = False

    def __init__(self, index: HostIndex, hit_tokens: dict[str, int]) -> None:
        self._index = index
        self._hit_tokens = hit_tokens

    def loadable_tokens(self, sequence: Sequence, cached: int, *, roughly: bool = False) -> int:
        lookup = self._index.lookup
        keys = sequence.reusable_keys
        find = lookup.estimate_hit if roughly else lookup.longest_hit
        return find(keys, cached // lookup.page_size) * lookup.page_size if keys else 0

    def begin(self, recv: RecvState, plan: ReplicaPlan) -> None:
        lookup = self._index.lookup
        hit = recv.load.tokens // lookup.page_size
        slots: list[list[int]] = [[] for _ in recv.tables]
        for page in lookup.pages_between(recv.load.sequence.page_keys, recv.first_page, hit):
            slots[page[0]].append(self._index.hold(page))
        recv.tables = [pages[: len(own)] for pages, own in zip(recv.tables, slots, strict=True)]
        recv.on_end = partial(self._end, recv, slots)
        plan.restores.append(KVRestore(recv.transfer, recv.tables, slots))

    async def fetch(self, recv: RecvState, announce: Announce) -> None:
        announce(recv.pages)
        await recv.until_received()

    def _end(self, recv: RecvState, slots: list[list[int]]) -> None:
        """The ranks may still be reading for a cancelled transfer, but only for its own pages."""
        for group, own in enumerate(slots):
            self._index.release(group, reversed(own))
        if not recv.is_complete:
            return
        sequence = recv.load.sequence
        restored = recv.load.tokens - recv.first_page * self._index.lookup.page_size
        from_disk = 0
        if sequence.prefetched_from is not None:
            from_disk = max(min(recv.load.tokens - sequence.prefetched_from, restored), 0)
            self._hit_tokens["disk"] += from_disk
            sequence.prefetched_from = None
        self._hit_tokens["host"] += restored - from_disk
        sequence.stats.disk_tokens += from_disk
        sequence.stats.host_tokens += restored - from_disk
