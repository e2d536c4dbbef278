"""How long a prefix is cached, in any place that holds the pages of each group under their keys."""

from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from baton_engine.cache.groups import CacheGroup

PageName = tuple[int, bytes]  # the number of a page's cache group, and its key


@dataclass(frozen=True, slots=True)
class PrefixLookup:
    """Hits are counted in keys, of which a sequence has one for each `page_size` tokens."""

    held: Mapping[CacheGroup, Container[bytes]]
    page_size: int

    @property
    def main_group(self) -> CacheGroup:
        """One that has a page for every key, if there is such a group."""
        return next(filter(self._has_every_key, self.held), next(iter(self.held)))

    def key_of(self, group: CacheGroup, keys: Sequence[bytes], page: int) -> bytes:
        return keys[group.keys_through(page, self.page_size) - 1]

    def longest_hit(self, keys: Sequence[bytes], cached: int = 0) -> int:
        """The most keys after which every group has all that the next token attends to.

        What a hit of `cached` keys needs is taken to be at hand.
        """
        hit = max(len(keys), cached)
        for group in self.held:
            if group.window is None:
                hit = self._hit_in(group, keys, cached, hit)
        # A shorter hit has another window, which may be missing in turn.
        windowed = [group for group in self.held if group.window]
        while True:
            hits = (self._hit_in(group, keys, cached, hit) for group in windowed)
            shortest = min(hits, default=hit)
            if shortest == hit:
                return hit
            hit = shortest

    def estimate_hit(self, keys: Sequence[bytes], cached: int = 0) -> int:
        """`longest_hit` in a few look-ups, as if no window were missing."""
        main = self.main_group
        if not self._has_every_key(main):
            return self.longest_hit(keys, cached)
        held = self.held[main]
        return bisect_left(keys, True, lo=cached, key=lambda key: key not in held)

    def pages_between(self, keys: Sequence[bytes], cached: int, hit: int) -> list[PageName]:
        """Those that extend a hit of `cached` keys to `hit`, in the order of their positions."""
        size = self.page_size
        ends = sorted(
            (group.keys_through(page, size), number)
            for number, group in enumerate(self.held)
            for page in group.pages_to_extend(cached * size, hit * size, size)
        )
        return [(number, keys[end - 1]) for end, number in ends]

    def _has_every_key(self, group: CacheGroup) -> bool:
        return group.window is None and group.page_tokens(self.page_size) == self.page_size

    def _hit_in(self, group: CacheGroup, keys: Sequence[bytes], cached: int, most: int) -> int:
        """The longest hit of up to `most` keys in one group."""
        size = self.page_size
        held = self.held[group]
        hit = most
        while True:
            needed = group.pages_to_extend(cached * size, hit * size, size)
            missing = next((i for i in needed if self.key_of(group, keys, i) not in held), None)
            if missing is None:
                return hit
            hit = group.keys_through(missing, size) - 1  # any longer hit would need that page too
