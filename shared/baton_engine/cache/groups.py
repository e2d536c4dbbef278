"""Cache groups: which positions a layer keeps, and so what a prefix hit and a hand-off need."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Buffers that keep the same positions. They share a pool of pages and a page table.

    A page covers `page_size` tokens, or one entry's tokens if those are more. Either way, the
    prefix key of the tokens up to its end names it.
    """

    window: int | None = None  # a token reads this many positions at most, its own included
    tokens_per_entry: int = 1  # above 1, only the last token of each run writes an entry
    window_step: int = 1  # the window ends at a multiple of this, and so moves by that much

    def fits(self, page_size: int) -> bool:
        return page_size % self.tokens_per_entry == 0 or self.tokens_per_entry % page_size == 0

    def page_tokens(self, page_size: int) -> int:
        return max(page_size, self.tokens_per_entry)

    def page_entries(self, page_size: int) -> int:
        return self.page_tokens(page_size) // self.tokens_per_entry

    def pages_for(self, tokens: int, page_size: int) -> int:
        return pages_for(tokens, self.page_tokens(page_size))

    def first_page(self, position: int, page_size: int) -> int:
        """The earliest page that is read from `position` on.

        It counts from the start of that position's page, so that a prefix hit can end there.
        """
        if self.window is None:
            return 0
        start = position - position % page_size
        window_end = (start // self.window_step + 1) * self.window_step
        return max(window_end - self.window, 0) // self.page_tokens(page_size)

    def pages_of_hit(self, tokens: int, page_size: int) -> range:
        """Those that must be cached for a prefix hit of that many tokens."""
        return range(self.first_page(tokens, page_size), tokens // self.page_tokens(page_size))

    def pages_to_extend(self, cached: int, tokens: int, page_size: int) -> range:
        """The full pages that extend a prefix hit of `cached` tokens to one of `tokens`."""
        needed = self.pages_of_hit(tokens, page_size)
        return range(max(needed.start, cached // self.page_tokens(page_size)), needed.stop)

    def keys_through(self, page: int, page_size: int) -> int:
        """How many of a sequence's keys there are up to the end of that page. The last names it."""
        return (page + 1) * self.page_tokens(page_size) // page_size

    def pages_to_load(self, cached: int, tokens: int, page_size: int) -> range:
        """Those that extend a prefix hit of `cached` tokens to `tokens`."""
        first = max(cached // self.page_tokens(page_size), self.first_page(tokens, page_size))
        return range(first, self.pages_for(tokens, page_size))

    def window_pages(self, page_size: int) -> int:
        """The most that a request holds between its steps; 0 if there is no window."""
        return self.pages_for(self.window - 1, page_size) + 1 if self.window else 0

    def pages_held(self, tokens: int, step_tokens: int, page_size: int) -> int:
        """The most pages at once for a request of `tokens`, which adds `step_tokens` a step."""
        whole = self.pages_for(tokens, page_size)
        if self.window is None:
            return whole
        return min(whole, self.window_pages(page_size) + self.pages_for(step_tokens, page_size))


FULL = CacheGroup()


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
