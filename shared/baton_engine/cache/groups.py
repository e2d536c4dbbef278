"""Cache groups: which positions a layer keeps, and so what a prefix hit and a hand-off need."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Buffers that keep the same positions. They share a pool of pages and a page table.

    Page i of every group covers the same tokens, so one prefix key names it in all of them.
    """

    window: int | None = None  # a token attends to this many positions, its own included
    tokens_per_entry: int = 1  # above 1, only the last token of each run writes an entry

    def first_page(self, position: int, page_size: int) -> int:
        """The earliest page that the token at `position`, or any after it, attends to."""
        if self.window is None:
            return 0
        return max(position - self.window + 1, 0) // page_size

    def pages_held(self, tokens: int, step_tokens: int, page_size: int) -> int:
        """The most pages at once for a request of `tokens`, which adds `step_tokens` a step."""
        whole = pages_for(tokens, page_size)
        if self.window is None:
            return whole
        return min(whole, pages_for(self.window + step_tokens, page_size) + 1)


FULL = CacheGroup()


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
