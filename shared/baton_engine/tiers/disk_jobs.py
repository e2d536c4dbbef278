"""What the leader asks of the ranks that do a host tier's disk I/O. All plain data."""

from msgspec import Struct


class PageFile(Struct, array_like=True, gc=False):
    group: int
    key: bytes
    slot: int = 0  # in the host tier, which the leader holds until the job ends
    used_at: int = 0  # in nanoseconds since the epoch; the least recently used are evicted first
    was_written: bool = False  # so a file of the right size needs no further look


class _Job(Struct, tag=True, kw_only=True):
    number: int = 0
    namespace: str = ""


class FindPages(_Job):
    """How far the files extend a prefix hit of `cached` keys."""

    keys: list[bytes]
    cached: int


class ReadPages(_Job):
    pages: list[PageFile]


class WritePages(_Job):
    """A page that has a file is only marked as used."""

    pages: list[PageFile]


class RemovePages(_Job):
    pages: list[PageFile] | None  # None for all of the namespace


DiskJob = FindPages | ReadPages | WritePages | RemovePages


class DiskResult(Struct):
    number: int
    hit: int = 0  # of `FindPages`
    succeeded: list[bool] = []  # for each page
    errors: int = 0
    used_bytes: int = 0
    failure: str = ""  # of `RemovePages`
