"""Reads request bodies, within one budget for all that have not been parsed yet."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from baton_gateway import limits
from baton_gateway.errors import OverloadedError, StalledError, TooLargeError

_SMALL_BYTES = 1 << 20  # a body of this size is never refused for the sake of those before it


@dataclass(eq=False, slots=True)
class Upload:
    owner: str | None = None
    # One buffer, since glibc maps a large one by itself and unmaps it as soon as it is freed.
    # A list of chunks would stay resident in the heap until the next trim.
    buffer: bytearray = field(default_factory=bytearray)
    size: int = 0  # as it counts against the budget
    is_evicted: bool = False

    def content(self) -> bytes:
        return bytes(self.buffer)


class Uploads:
    """Beyond the budget, the tenant with the most bytes loses its most silent client's body."""

    def __init__(self) -> None:
        self._size = 0
        self._size_of = Counter[str | None]()  # by owner
        self._arriving: dict[Upload, asyncio.Timeout] = {}  # least recently active first

    @contextmanager
    def open(self, owner: str | None = None) -> Iterator[Upload]:
        upload = Upload(owner)
        try:
            yield upload
        finally:
            self.release(upload)

    def release(self, upload: Upload) -> None:
        self._size -= upload.size
        self._size_of[upload.owner] -= upload.size
        upload.size = 0
        upload.buffer = bytearray()

    async def read(self, request: Request, upload: Upload) -> None:
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.SILENCE_SECONDS) as deadline:
                async for chunk in request.stream():
                    if chunk and not upload.is_evicted:
                        self._mark_active(upload, deadline)
                        upload.buffer += chunk
                        self._count(len(chunk), upload)
        except TimeoutError:
            if not upload.is_evicted:
                raise StalledError("request body") from None
        finally:
            self._arriving.pop(upload, None)
        if upload.is_evicted:
            raise _over_budget()

    def count_whole(self, size: int, upload: Upload) -> None:
        """For a body that has arrived by other means, and is held there."""
        self._count(size, upload)
        if upload.is_evicted:
            raise _over_budget()

    def _count(self, size: int, upload: Upload) -> None:
        _check_size(upload.size + size)
        upload.size += size
        self._size += size
        self._size_of[upload.owner] += size
        while self._size > limits.UPLOAD_BYTES:
            [(heaviest, _)] = self._size_of.most_common(1)
            silent = next((each for each in self._arriving if each.owner == heaviest), upload)
            if silent is upload:
                break
            self._evict(silent)
        if self._size > limits.UPLOAD_BYTES and upload.size > _SMALL_BYTES:
            owners = sum(map(bool, self._size_of.values()))
            if self._size_of[upload.owner] > limits.UPLOAD_BYTES / owners:
                self._evict(upload)

    def _mark_active(self, upload: Upload, deadline: asyncio.Timeout) -> None:
        deadline.reschedule(asyncio.get_running_loop().time() + limits.SILENCE_SECONDS)
        self._arriving.pop(upload, None)
        self._arriving[upload] = deadline

    def _evict(self, upload: Upload) -> None:
        self.release(upload)
        upload.is_evicted = True
        deadline = self._arriving.pop(upload, None)
        if deadline and not deadline.expired():
            deadline.reschedule(0)


def _over_budget() -> OverloadedError:
    return OverloadedError(
        "The request bodies that this gateway is reading are above its limit of "
        f"{limits.UPLOAD_BYTES} bytes in all. Try again shortly."
    )


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLargeError(f"The request body is above the limit of {limits.BODY_BYTES} bytes.")
