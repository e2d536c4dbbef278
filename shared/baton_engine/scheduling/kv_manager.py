"""A replica's pages in every cache group: prefix hits, allocation, and release behind a window."""

from collections.abc import Callable, Mapping

from baton_core.prefixes import page_keys, root_key
from baton_engine.cache.groups import CacheGroup, pages_for
from baton_engine.cache.hits import PageName, PrefixLookup
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.sequence import PageTable, Sequence


class PageObserver:
    """Hears which pages are worth keeping beyond this KV cache, as a tier behind it must."""

    def notice_filled(self, sequence: Sequence, pages: list[PageName]) -> None:
        """These have just been published."""

    def notice_used(self, sequence: Sequence) -> None:
        """The sequence is about to give back its pages."""

    def notice_withdrawn(self, sequence: Sequence) -> None:
        """Any page under its keys may be at fault."""


class KVCacheManager:
    def __init__(
        self,
        pool_sizes: Mapping[CacheGroup, int],
        page_size: int,
        step_tokens: int,
        key_lookahead: int = 0,
        on_change: Callable[[bytes, bool], None] = lambda key, is_cached: None,
    ) -> None:
        """A sequence writes at most `step_tokens` at once.

        `on_change` hears of the pages of one group, which has them all if there is such a group.
        """
        self.groups = list(pool_sizes)
        self.pools = [PagePool(size) for size in pool_sizes.values()]
        self.page_size = page_size
        self._step_tokens = step_tokens
        self._key_lookahead = key_lookahead
        self._pool_of = dict(zip(self.groups, self.pools, strict=True))
        self.lookup = PrefixLookup(self._pool_of, page_size)
        self.observer = PageObserver()
        self._pool_of[self.lookup.main_group].on_change = on_change

    @property
    def pages_in_use(self) -> int:
        return sum(pool.in_use for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def extend_keys(self, keys: list[bytes], tokens: list[int], cache_salt: bytes = b"") -> None:
        parent = keys[-1] if keys else root_key(cache_salt)
        keys += page_keys(tokens, self.page_size, self._key_lookahead, len(keys), parent)

    def may_fit(self, keys: list[bytes], tokens: int) -> bool:
        """False only if `allocate` is sure to fail for a sequence of that length."""
        main = self.lookup.main_group
        if main.window or main.tokens_per_entry > self.page_size:
            return True
        return self._pool_of[main].has_room(self.pages_for(tokens) - self.lookup.estimate_hit(keys))

    def allocate(self, sequence: Sequence, hit: int, start: int, tokens: int, spare: int) -> bool:
        """Give the sequence its `hit` cached pages, and room to run from `start` up to `tokens`.

        A group with a window gets only as far as one step. It fails unless `spare` pages are left.
        """
        page_size = self.page_size
        needs = []
        for group, pool in self._pool_of.items():
            first = group.first_page(start, page_size)
            most = group.pages_held(tokens, self._step_tokens, page_size)
            end = min(group.pages_for(tokens, page_size), first + most)
            cached = range(first, group.pages_of_hit(hit * page_size, page_size).stop)
            shared = [pool[self.lookup.key_of(group, sequence.page_keys, page)] for page in cached]
            fresh = end - first - len(shared)
            if not pool.has_room(fresh + spare, shared):
                return False
            needs.append((pool, first, shared, fresh))
        likely_hits = self._likely_hits(sequence, hit)
        sequence.page_tables = [
            PageTable(first, pool.acquire(fresh, shared), likely_hits=likely)
            for (pool, first, shared, fresh), likely in zip(needs, likely_hits, strict=True)
        ]
        self._note_capacity(sequence)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence pages up to that position in every group, or in none."""
        missing = [
            max(group.pages_for(tokens, self.page_size) - table.end, 0)
            for group, table in zip(self.groups, sequence.page_tables, strict=True)
        ]
        if not all(map(PagePool.has_room, self.pools, missing)):
            return False
        for pool, table, count in zip(self.pools, sequence.page_tables, missing, strict=True):
            table.pages += pool.acquire(count)
        self._note_capacity(sequence)
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer to later sequences the pages that the tokens from `start` to `end` have filled."""
        if start // self.page_size == end // self.page_size:
            return
        self.extend_keys(sequence.page_keys, sequence.tokens, sequence.caller.cache_salt)
        filled = []
        for number, (group, pool) in enumerate(self._pool_of.items()):
            table = sequence.page_tables[number]
            page_tokens = group.page_tokens(self.page_size)
            for index in range(max(start // page_tokens, table.first), end // page_tokens):
                key = self.lookup.key_of(group, sequence.page_keys, index)
                pool.publish(table.pages[index - table.first], key)
                if group.window is None or index in table.likely_hits:
                    filled.append((number, key))
        self.observer.notice_filled(sequence, filled)

    def release_behind_windows(self, sequence: Sequence) -> None:
        in_session = sequence.caller.in_session
        for group, pool, table in zip(self.groups, self.pools, sequence.page_tables, strict=True):
            first = group.first_page(sequence.computed, self.page_size)
            if first <= table.first:
                continue
            for index, page in enumerate(table.between(table.first, first), table.first):
                is_likely = index in table.likely_hits
                pool.release([page], are_likely_hits=is_likely, in_session=in_session)
            del table.pages[: first - table.first]
            table.first = first

    def withdraw(self, sequence: Sequence) -> None:
        """Offer the sequence's pages to no later sequence."""
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.withdraw(table.pages)
        self.observer.notice_withdrawn(sequence)

    def withdraw_all(self) -> None:
        for pool in self.pools:
            pool.withdraw_all()

    def release(self, sequence: Sequence) -> None:
        self.observer.notice_used(sequence)
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            last_first = reversed(table.pages)  # a prefix must outlive what follows it
            pool.release(last_first, in_session=sequence.caller.in_session)
        sequence.page_tables = []
        sequence.capacity = 0

    def _likely_hits(self, sequence: Sequence, hit: int) -> list[set[int]]:
        """For each group, the pages of the windows at which a later request may well resume.

        Those are where this one did, where it parts from the cached prompts, and where its own
        prompt ends. Its other windows are evicted first, or one long prompt would evict them all.
        """
        page_size = self.page_size
        prompt_pages = (len(sequence.tokens) - 1) // page_size
        ends = {hit, self.lookup.estimate_hit(sequence.page_keys), prompt_pages}
        return [
            {index for end in ends for index in group.pages_of_hit(end * page_size, page_size)}
            if group.window
            else set()
            for group in self.groups
        ]

    def _note_capacity(self, sequence: Sequence) -> None:
        sequence.capacity = min(
            table.end * group.page_tokens(self.page_size)
            for group, table in zip(self.groups, sequence.page_tables, strict=True)
        )
