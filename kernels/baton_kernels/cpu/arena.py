"""Memory for packed weights, on huge pages where the system has them."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


class Arena:
    """Cuts tensors from large slabs, since many matrices are smaller than one huge page.

    A slab is returned to the system when its last tensor is dropped. Its unused end is never
    touched, and so takes no memory.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if size > len(self._free):
            self._free = _slab(max(size, _SLAB_BYTES))
        memory, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def _slab(size: int) -> memoryview:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    return memoryview(memory)[-address % _HUGE_PAGE :]
