"""How many pages each cache group gets."""

import sys
from collections.abc import Collection
from dataclasses import dataclass

from baton_engine.cache.groups import CacheGroup

_TOKENS_PER_CACHED_WINDOW = 8192  # a cached prefix is of no use without the window at its end


@dataclass(frozen=True, slots=True)
class Concurrency:
    """What runs at once. That decides the room for windows, which no request's length does."""

    requests: int = sys.maxsize
    step_tokens: int = sys.maxsize


UNLIMITED = Concurrency()


def pool_sizes(
    groups: Collection[CacheGroup], pages: int, page_size: int, concurrency: Concurrency
) -> dict[CacheGroup, int]:
    """For a KV cache of `pages` × `page_size` tokens. No group gets more than `pages`."""
    if all(group.window for group in groups):
        return dict.fromkeys(groups, pages)
    tokens = pages * page_size

    def wanted(group: CacheGroup) -> int:
        if group.window is None:  # each request has a part-filled page, and is left one to grow by
            return group.pages_for(tokens, page_size) + 2 * concurrency.requests
        windows = concurrency.requests + tokens // _TOKENS_PER_CACHED_WINDOW
        step_pages = group.pages_for(concurrency.step_tokens, page_size)
        return windows * group.window_pages(page_size) + step_pages

    return {group: min(wanted(group), pages) for group in groups}
