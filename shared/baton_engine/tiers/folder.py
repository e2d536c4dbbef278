"""The disk tier's folder, which any number of processes keep within one limit.

A small file holds the bytes in use, and is locked while a page's file is made. It may count too
much, after a crash or a removal. So when it reaches the limit, the files are counted again, and
only then are the least recently used removed.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from baton_engine.tiers.page_files import SUFFIX, VERSION

_BLOCK_BYTES = 4096
_ENTRY_BYTES = 128  # what a file's name takes in the folder
_KEPT_SHARE = 0.9  # of the limit, after old files are removed
_USAGE = struct.Struct("<QQ")  # the bytes, and their checksum
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # a link or a pipe under a page's name is only a miss


def bytes_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES + _ENTRY_BYTES


class PageFolder:
    def __init__(self, root: Path, limit: int) -> None:
        self.path = root / f"kv-v{VERSION}"
        self.used_bytes = 0  # as last seen
        self._limit = limit

    def make(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self.path / name)
        except OSError:
            return None

    @contextmanager
    def open(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        descriptor = os.open(self.path / name, flags | _FLAGS, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def create(self, name: str, size: int) -> None:
        """Give the file its whole size at once, so that another process counts all of it."""
        needed = bytes_on_disk(size)
        if needed > self._limit:
            raise OSError(f"a page takes {needed:,} bytes, which is above --hicache-storage-size")
        with self._locked() as usage:
            if (stat := self.stat(name)) and stat.st_size == size:
                return  # another process was first
            self.remove(name)
            used = _read_usage(usage)
            if used is None or used + needed > self._limit:
                used = self._recount(needed)
            self._write_usage(usage, used + needed)
            with self.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                os.ftruncate(descriptor, size)

    def mark_used(self, name: str, at: int) -> None:
        """A file's time of change is that of its last use, in nanoseconds."""
        os.utime(self.path / name, ns=(at, at), follow_symlinks=False)

    def remove(self, name: str) -> None:
        with suppress(OSError):  # it has gone already, or the disk is read-only
            (self.path / name).unlink()

    def remove_all(self, prefix: str) -> None:
        with self._locked() as usage:
            for _, _, name in self._files():
                if name.startswith(prefix):
                    (self.path / name).unlink(missing_ok=True)
            self._write_usage(usage, self._recount(0))

    def enforce_limit(self) -> None:
        with self._locked() as usage:
            self._write_usage(usage, self._recount(0))

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The file is opened anew each time, since the folder may have been removed."""
        if self.stat("usage") is None:
            self.make()
        with self.open("usage", os.O_RDWR | os.O_CREAT) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage

    def _write_usage(self, usage: int, used: int) -> None:
        os.pwrite(usage, _USAGE.pack(used, _checksum(used)), 0)
        self.used_bytes = used

    def _recount(self, needed: int) -> int:
        """The bytes in use, once there is room for that many more."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        if used + needed <= self._limit * (_KEPT_SHARE if needed else 1):
            return used
        for _, size, name in files:
            if used + needed <= self._limit * _KEPT_SHARE:
                break
            (self.path / name).unlink(missing_ok=True)
            used -= size
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """The time of each one's last use, its bytes on disk, and its name."""
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not entry.name.endswith(SUFFIX) or entry.is_dir(follow_symlinks=False):
                    continue
                with suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    yield stat.st_mtime_ns, bytes_on_disk(stat.st_size), entry.name


def _read_usage(usage: int) -> int | None:
    """None if the file is new or damaged."""
    used, checksum = _USAGE.unpack(os.pread(usage, _USAGE.size, 0).ljust(_USAGE.size, b"\0"))
    return int(used) if checksum == _checksum(used) else None


def _checksum(used: int) -> int:
    return xxh3_64_intdigest(str(used).encode())
