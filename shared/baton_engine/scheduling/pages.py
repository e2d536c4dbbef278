"""Which pages are free, which are held, and which hold a prefix worth keeping."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable

from baton_core.prefixes import page_keys


class PagePool:
    """A page that nobody holds stays cached under its key until its room is needed."""

    def __init__(
        self,
        pages: int,
        page_size: int,
        key_lookahead: int = 0,
        on_change: Callable[[bytes, bool], None] = lambda key, is_cached: None,
    ) -> None:
        self._on_change = on_change
        self.size = pages
        self.page_size = page_size
        self._key_lookahead = key_lookahead
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that touched memory is reused
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def extend_keys(self, keys: list[bytes], tokens: list[int]) -> None:
        parent = keys[-1] if keys else b""
        keys += page_keys(tokens, self.page_size, self._key_lookahead, len(keys), parent)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest prefix of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def estimate_match(self, keys: list[bytes]) -> int:
        """`len(match(keys))` in a few look-ups, unless a page has outlived one before it."""
        return bisect_left(keys, True, key=lambda key: key not in self._page_of)

    def acquire(self, fresh: int, shared: list[int], spare: int = 0) -> list[int] | None:
        """Hold the `shared` pages and `fresh` more, unless that would leave fewer than `spare`."""
        if fresh + spare + sum(page in self._evictable for page in shared) > self.available:
            return None
        for page in shared:
            self._evictable.pop(page, None)
        pages = shared + [self._take() for _ in range(fresh)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later sequences. Nobody writes to it from here on."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key
            self._on_change(key, True)

    def withdraw(self, pages: list[int]) -> None:
        """Offer these held pages to no later sequence."""
        for page in pages:
            if page in self._key_of:
                self._forget(page)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix must outlive what follows it
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._evictable.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        self._on_change(key, False)
