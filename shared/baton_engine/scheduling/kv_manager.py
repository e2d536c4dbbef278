"""A replica's pages in every cache group: prefix hits, allocation, and release behind a window."""

from bisect import bisect_left
from collections.abc import Callable

from baton_core.prefixes import page_keys
from baton_engine.cache.groups import CacheGroup, pages_for
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.sequence import PageTable, Sequence


class KVCacheManager:
    def __init__(
        self,
        groups: list[CacheGroup],
        pages: int,
        page_size: int,
        step_tokens: int,
        key_lookahead: int = 0,
        on_change: Callable[[bytes, bool], None] = lambda key, is_cached: None,
    ) -> None:
        """Each group gets `pages`. A sequence writes at most `step_tokens` at once.

        `on_change` hears of the pages of one group, without a window if there is such a group.
        """
        self.groups = groups
        self.page_size = page_size
        self._step_tokens = step_tokens
        self._key_lookahead = key_lookahead
        self._main = next((i for i, group in enumerate(groups) if group.window is None), 0)
        self.pools = [PagePool(pages) for _ in groups]
        self.pools[self._main].on_change = on_change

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
        while True:
            shortest = min(self._hit_in(index, keys, hit) for index in range(len(self.groups)))
            if shortest == hit:
                return hit
            hit = shortest

    def estimate_hit(self, keys: list[bytes]) -> int:
        """`longest_hit` in a few look-ups, where a group keeps every position."""
        if self.groups[self._main].window is not None:
            return self.longest_hit(keys)
        pool = self.pools[self._main]
        return bisect_left(keys, True, key=lambda key: key not in pool)

    def allocate(self, sequence: Sequence, hit: int, start: int, tokens: int, spare: int) -> bool:
        """Give the sequence its `hit` cached pages, and room to run from `start` up to `tokens`.

        A group with a window gets only as far as one step. It fails unless `spare` pages are left.
        """
        needs = []
        for group, pool in zip(self.groups, self.pools, strict=True):
            first = group.first_page(start, self.page_size)
            most = group.pages_held(tokens, self._step_tokens, self.page_size)
            end = min(self.pages_for(tokens), first + most)
            shared = [pool[key] for key in sequence.page_keys[first:hit]]
            fresh = end - first - len(shared)
            if not pool.has_room(fresh + spare, shared):
                return False
            needs.append((pool, first, shared, fresh))
        sequence.page_tables = [
            PageTable(first, pool.acquire(fresh, shared)) for pool, first, shared, fresh in needs
        ]
        self._note_capacity(sequence)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence pages up to that position in every group, or in none."""
        missing = [max(self.pages_for(tokens) - table.end, 0) for table in sequence.page_tables]
        if not all(map(PagePool.has_room, self.pools, missing)):
            return False
        for pool, table, count in zip(self.pools, sequence.page_tables, missing, strict=True):
            table.pages += pool.acquire(count)
        self._note_capacity(sequence)
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer to later sequences the pages that the tokens from `start` to `end` have filled."""
        filled = range(start // self.page_size, end // self.page_size)
        if not filled:
            return
        self.extend_keys(sequence.page_keys, sequence.tokens)
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            for index in range(max(filled.start, table.first), filled.stop):
                pool.publish(table.pages[index - table.first], sequence.page_keys[index])

    def release_behind_windows(self, sequence: Sequence) -> None:
        for group, pool, table in zip(self.groups, self.pools, sequence.page_tables, strict=True):
            count = group.first_page(sequence.computed, self.page_size) - table.first
            if count > 0:
                pool.release(table.pages[:count])
                del table.pages[:count]
                table.first += count

    def withdraw(self, sequence: Sequence) -> None:
        """Offer the sequence's pages to no later sequence."""
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.withdraw(table.pages)

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.release(reversed(table.pages))  # a prefix must outlive what follows it
        sequence.page_tables = []
        sequence.capacity = 0

    def _hit_in(self, index: int, keys: list[bytes], most: int) -> int:
        """The longest hit of up to `most` pages in one group."""
        group = self.groups[index]
        pool = self.pools[index]
        hit = most
        while True:
            needed = range(group.first_page(hit * self.page_size, self.page_size), hit)
            missing = next((page for page in needed if keys[page] not in pool), None)
            if missing is None:
                return hit
            hit = missing  # any longer hit would need that page too

    def _note_capacity(self, sequence: Sequence) -> None:
        sequence.capacity = min(table.end for table in sequence.page_tables) * self.page_size
