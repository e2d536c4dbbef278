"""Memory for packed weights and caches, on huge pages where the system has them."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from pathlib import Path

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# Linux's constants, which the mmap module lacks.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


class Arena:
    """Cuts tensors from large slabs, since many matrices are smaller than one huge page.

    A slab is returned to the system when its last tensor is dropped. Its unused end is never
    touched, and so takes no memory.
    """

    def __init__(self, slab: memoryview | None = None, *, filled: bool = False) -> None:
        """`filled` says that another process has made the same cuts in `slab`, and written them."""
        self._free = slab or memoryview(b"")
        self.filled = filled

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if size > len(self._free):
            self._free = _slab(max(size, _SLAB_BYTES))
            self.filled = False
        memory = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return torch.frombuffer(memory, dtype=dtype).view(shape)


@contextlib.contextmanager
def shared_arena(path: str, size: int, contents: str) -> Iterator[Arena]:
    """An arena of about `size` bytes in a file, for one process at a time.

    The first to leave the block without an error has filled it, and labels it with `contents`.
    If the file has another label, or cannot be used, the arena is private.
    """
    label = blake2b(contents.encode()).digest()
    size += _HUGE_PAGE + -size % _HUGE_PAGE  # the label goes after, so that this stays aligned
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(Path(path).open("r+b", buffering=0)).fileno()
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a mapping would keep it locked
            filled = os.fstat(file).st_size % _HUGE_PAGE > 0
            if filled and os.pread(file, len(label), size) != label:
                raise FileExistsError
            if not filled:
                os.ftruncate(file, size)
            slab = _map(file, size)
        except OSError:
            slab = None
        yield Arena(slab, filled=filled) if slab else Arena()
        if slab:
            os.pwrite(file, label, size)


def _slab(size: int) -> memoryview:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[-_address(memoryview(memory)) % _HUGE_PAGE :]


def _map(file: int, size: int) -> memoryview:
    """Over a slab, since a huge page needs an aligned address, which `mmap.mmap` cannot ask for."""
    libc = ctypes.CDLL(None)
    slab = _slab(size)[:size]
    address = _address(slab)
    word = ctypes.c_size_t
    libc.mmap.restype = word
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if libc.mmap(word(address), word(size), access, flags, file, word(0)) != address:
        raise OSError

    # Most systems give shared memory huge pages only on this request, and only if it is in use.
    def make_huge(offset: int) -> None:
        ctypes.string_at(address + offset, 1)
        libc.madvise(word(address + offset), word(_HUGE_PAGE), _MADV_COLLAPSE)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(make_huge, range(0, size, _HUGE_PAGE)))
    return slab


def _address(memory: memoryview) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
