"""Makes glibc give freed memory back. It would keep a large request's for good."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Call before threads start. Each would get its own, whose end `release_heap` cannot free."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def keep_heaps_short() -> None:
    """For threads that must not share a heap. glibc would let each keep 64 MiB at its end."""
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 << 20)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def release_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
