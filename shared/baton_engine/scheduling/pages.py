"""The pages of one cache group: which are free, which are held, and which hold a cached prefix."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable


class PagePool:
    """A page that nobody holds stays cached under its key until its room is needed."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.on_change: Callable[[bytes, bool], None] = lambda key, is_cached: None
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that touched memory is reused
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # and these go before any of those
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def __getitem__(self, key: bytes) -> int:
        return self._page_of[key]

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._unlikely) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def has_room(self, fresh: int, shared: Collection[int] = ()) -> bool:
        revived = sum(not self._holders[page] for page in shared)
        return fresh + revived <= self.available

    def acquire(self, fresh: int, shared: Collection[int] = ()) -> list[int]:
        """Hold the `shared` pages and `fresh` more. The caller has checked that there is room."""
        for page in shared:
            self._evictable.pop(page, None)
            self._unlikely.pop(page, None)
        pages = [*shared, *(self.take_free_page() for _ in range(fresh))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def take_free_page(self) -> int:
        """A blank page if there is one, or else the cached page that is next to be evicted."""
        if self._blank:
            return self._blank.pop()
        page, _ = (self._unlikely or self._evictable).popitem(last=False)
        self._forget(page)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later sequences. Nobody writes to it from here on."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self.on_change(key, True)

    def withdraw(self, pages: list[int]) -> None:
        """Offer these held pages to no later sequence."""
        for page in pages:
            if page in self._key_of:
                self._forget(page)

    def release(self, pages: Iterable[int], *, are_likely_hits: bool = True) -> None:
        """Those that stay cached will be evicted in this order."""
        queue = self._evictable if are_likely_hits else self._unlikely
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                queue[page] = None
            else:
                self._blank.append(page)

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        self.on_change(key, False)
