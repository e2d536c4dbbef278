"""The pages of one cache group: which are free, which are held, and which hold a cached prefix."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

SESSION_SECONDS = 300  # a session's pages count as used for this long after each of its turns


class PagePool:
    """A page that nobody holds stays cached under its key until its room is needed."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.on_change: Callable[[bytes, bool], None] = lambda key, is_cached: None
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that touched memory is reused
        # The cached pages that nobody holds, each with the time of its last use, oldest first.
        self._evictable: OrderedDict[int, float] = OrderedDict()
        self._in_sessions: OrderedDict[int, float] = OrderedDict()
        self._unlikely: OrderedDict[int, float] = OrderedDict()  # these go before any of those
        self._session_ends: dict[int, float] = {}  # kept while others use a session's page
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._page_of

    def __getitem__(self, key: bytes) -> int:
        return self._page_of[key]

    @property
    def available(self) -> int:
        cached = len(self._unlikely) + len(self._evictable) + len(self._in_sessions)
        return len(self._blank) + cached

    @property
    def in_use(self) -> int:
        return self.size - self.available

    @property
    def filled(self) -> int:
        """Those that are held or cached."""
        return self.size - len(self._blank)

    def has_room(self, fresh: int, shared: Collection[int] = ()) -> bool:
        revived = sum(not self._holders[page] for page in shared)
        return fresh + revived <= self.available

    def acquire(self, fresh: int, shared: Collection[int] = ()) -> list[int]:
        """Hold the `shared` pages and `fresh` more. The caller has checked that there is room."""
        for page in shared:
            self._unqueue(page)
        pages = [*shared, *(self.take_free_page() for _ in range(fresh))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def take_free_page(self) -> int:
        """A blank page if there is one, or else the cached page that is next to be evicted."""
        if self._blank:
            return self._blank.pop()
        queue = self._unlikely or min(
            filter(None, (self._evictable, self._in_sessions)),
            key=lambda pages: next(iter(pages.values())),
        )
        page, _ = queue.popitem(last=False)
        self._forget(page)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later sequences. Nobody writes to it from here on."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self.on_change(key, True)

    def withdraw(self, pages: Iterable[int]) -> None:
        """Offer these pages to no later sequence. Whoever holds one keeps it."""
        for page in pages:
            if page not in self._key_of:
                continue
            self._forget(page)
            if not self._holders[page]:
                self._unqueue(page)
                self._blank.append(page)

    def withdraw_keys(self, keys: Iterable[bytes]) -> None:
        self.withdraw([self._page_of[key] for key in keys if key in self._page_of])

    def withdraw_all(self) -> None:
        self.withdraw(list(self._key_of))

    def release(
        self, pages: Iterable[int], *, are_likely_hits: bool = True, in_session: bool = False
    ) -> None:
        """Those that stay cached will be evicted in this order."""
        now = time.monotonic()
        for page in pages:
            self._holders[page] -= 1
            if in_session and page in self._key_of:
                self._session_ends[page] = now + SESSION_SECONDS
            if self._holders[page]:
                continue
            if page not in self._key_of:
                self._blank.append(page)
            elif not are_likely_hits:
                self._unlikely[page] = now
            elif self._session_ends.get(page, 0) > now:
                self._in_sessions[page] = self._session_ends[page]
            else:
                self._evictable[page] = now

    def _unqueue(self, page: int) -> None:
        for queue in (self._evictable, self._in_sessions, self._unlikely):
            queue.pop(page, None)

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        self._session_ends.pop(page, None)
        self.on_change(key, False)
