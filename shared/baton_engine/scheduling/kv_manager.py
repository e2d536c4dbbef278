"""A replica's pages in every cache group: prefix hits, allocation, and release behind a window."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

from baton_core.prefixes import page_keys
from baton_engine.cache.groups import CacheGroup, pages_for
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.sequence import PageTable, Sequence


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
        self._main = next(filter(self._has_every_key, self.groups), self.groups[0])
        self._pool_of[self._main].on_change = on_change

    @property
    def pages_in_use(self) -> int:
        return sum(pool.in_use for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def extend_keys(self, keys: list[bytes], tokens: list[int]) -> None:
        parent = keys[-1] if keys else b""
        keys += page_keys(tokens, self.page_size, self._key_lookahead, len(keys), parent)

    def longest_hit(self, keys: list[bytes]) -> int:
        """The most leading pages after which every group has all that the next token attends to."""
        hit = len(keys)
        for group in self.groups:
            if group.window is None:
                hit = self._hit_in(group, keys, hit)
        # A shorter hit has another window, which may be missing in turn.
        windowed = [group for group in self.groups if group.window]
        while True:
            shortest = min((self._hit_in(group, keys, hit) for group in windowed), default=hit)
            if shortest == hit:
                return hit
            hit = shortest

    def estimate_hit(self, keys: list[bytes]) -> int:
        """`longest_hit` in a few look-ups, as if no window were missing."""
        if not self._has_every_key(self._main):
            return self.longest_hit(keys)
        pool = self._pool_of[self._main]
        return bisect_left(keys, True, key=lambda key: key not in pool)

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
            shared = [pool[self._key(group, sequence.page_keys, index)] for index in cached]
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
        self.extend_keys(sequence.page_keys, sequence.tokens)
        for group, pool, table in zip(self.groups, self.pools, sequence.page_tables, strict=True):
            page_tokens = group.page_tokens(self.page_size)
            for index in range(max(start // page_tokens, table.first), end // page_tokens):
                key = self._key(group, sequence.page_keys, index)
                pool.publish(table.pages[index - table.first], key)

    def release_behind_windows(self, sequence: Sequence) -> None:
        for group, pool, table in zip(self.groups, self.pools, sequence.page_tables, strict=True):
            first = group.first_page(sequence.computed, self.page_size)
            if first <= table.first:
                continue
            for index, page in enumerate(table.between(table.first, first), table.first):
                pool.release([page], are_likely_hits=index in table.likely_hits)
            del table.pages[: first - table.first]
            table.first = first

    def withdraw(self, sequence: Sequence) -> None:
        """Offer the sequence's pages to no later sequence."""
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.withdraw(table.pages)

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.release(reversed(table.pages))  # a prefix must outlive what follows it
        sequence.page_tables = []
        sequence.capacity = 0

    def _has_every_key(self, group: CacheGroup) -> bool:
        return group.window is None and group.page_tokens(self.page_size) == self.page_size

    def _key(self, group: CacheGroup, keys: list[bytes], index: int) -> bytes:
        """Of that page of the group."""
        return keys[self._end_of(group, index) - 1]

    def _end_of(self, group: CacheGroup, index: int) -> int:
        """How many of a sequence's keys there are up to the end of that page of the group."""
        return (index + 1) * group.page_tokens(self.page_size) // self.page_size

    def _hit_in(self, group: CacheGroup, keys: list[bytes], most: int) -> int:
        """The longest hit of up to `most` pages in one group."""
        pool = self._pool_of[group]
        hit = most
        while True:
            needed = group.pages_of_hit(hit * self.page_size, self.page_size)
            missing = next((i for i in needed if self._key(group, keys, i) not in pool), None)
            if missing is None:
                return hit
            hit = self._end_of(group, missing) - 1  # any longer hit would need that page too

    def _likely_hits(self, sequence: Sequence, hit: int) -> list[set[int]]:
        """For each group, the pages of the windows at which a later request may well resume.

        Those are where this one did, where it parts from the cached prompts, and where its own
        prompt ends. Its other windows are evicted first, or one long prompt would evict them all.
        """
        page_size = self.page_size
        prompt_pages = (len(sequence.tokens) - 1) // page_size
        ends = {hit, self.estimate_hit(sequence.page_keys), prompt_pages}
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
