"""Which page each slot of a host tier holds. The replicas that share the tier share this."""

from collections import Counter
from collections.abc import Callable, Iterable

from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.hits import PageName, PrefixLookup
from baton_engine.scheduling.pages import PagePool


class HostIndex:
    """A slot is held while anything reads or writes it, so that it cannot go to another page."""

    def __init__(self, slot_counts: dict[CacheGroup, int], page_size: int) -> None:
        self.pools = [PagePool(count) for count in slot_counts.values()]
        self.lookup = PrefixLookup(dict(zip(slot_counts, self.pools, strict=True)), page_size)
        self.main_group = list(slot_counts).index(self.lookup.main_group)
        self.epoch = 0  # rises when pages are withdrawn, which voids those that are on their way
        self.incoming: set[PageName] = set()  # those that are being saved, or read from disk
        # Hears of pages that have been added or used, and whether that was in a session.
        self.on_use: Callable[[list[PageName], bool], None] = lambda pages, in_session: None

    def __contains__(self, page: PageName) -> bool:
        group, key = page
        return key in self.pools[group]

    def has_room(self, pages: Iterable[PageName]) -> bool:
        counts = Counter(group for group, _ in pages)
        return all(self.pools[group].has_room(count) for group, count in counts.items())

    def reserve(self, group: int) -> int:
        """Hold a slot for a new page. The caller has checked that there is room."""
        return self.pools[group].acquire(1)[0]

    def publish(self, page: PageName, slot: int) -> None:
        group, key = page
        self.pools[group].publish(slot, key)

    def hold(self, page: PageName) -> int:
        group, key = page
        pool = self.pools[group]
        return pool.acquire(0, [pool[key]])[0]

    def release(self, group: int, slots: Iterable[int], *, in_session: bool = False) -> None:
        self.pools[group].release(slots, in_session=in_session)

    def touch(self, pages: list[PageName], *, in_session: bool) -> None:
        """Mark a prefix as used. Its end will be evicted before its beginning."""
        last_first = [page for page in reversed(pages) if page in self]
        for page in last_first:
            self.release(page[0], [self.hold(page)], in_session=in_session)
        self.on_use(last_first, in_session)

    def withdraw(self, keys: list[bytes] | None) -> None:
        """The pages under those keys in every group, or else all pages."""
        self.epoch += 1
        for pool in self.pools:
            if keys is None:
                pool.withdraw_all()
            else:
                pool.withdraw_keys(keys)
