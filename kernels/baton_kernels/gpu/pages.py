"""Copies between scattered cache pages and the contiguous buffers of the hand-off."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from baton_kernels.gpu.numerics import Pointer
from baton_kernels.gpu.target import Target

_CHUNK_BYTES = 8192  # four 16-byte loads in flight for each thread
_VECTOR_BYTES = 16


class _CacheRow(NamedTuple):
    """What the kernel knows of one cache. Nothing in it depends on the pages."""

    address: int
    page_stride: int
    page_bytes: int
    earlier_page_bytes: int  # of all the caches before this one


# For each first cache: the tables on its device, by their rows. A graph cannot capture an upload.
_tables = WeakTensorKeyDictionary()


@triton.jit
def copy_pages_kernel(
    table: Pointer,
    packed: Pointer,
    pages: Pointer,
    GATHER: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each page of each cache."""
    index = tl.program_id(0)
    row = table + 4 * tl.program_id(1)
    page_bytes = tl.multiple_of(tl.load(row + 2), ALIGNMENT)
    address = tl.load(row) + tl.load(pages + index) * tl.load(row + 1)
    in_cache = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), ALIGNMENT)
    place = tl.load(row + 3) * tl.num_programs(0) + index * page_bytes
    in_packed = packed + tl.multiple_of(place, ALIGNMENT)
    for first in range(0, page_bytes, CHUNK):
        offsets = first + tl.arange(0, CHUNK)
        present = offsets < page_bytes
        if GATHER:
            tl.store(in_packed + offsets, tl.load(in_cache + offsets, present), present)
        else:
            tl.store(in_cache + offsets, tl.load(in_packed + offsets, present), present)


def copy_pages(
    target: Target, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
) -> None:
    rows = _describe(caches)
    size = len(pages) * sum(row.page_bytes for row in rows)
    if data.shape != (size,) or not data.is_contiguous():
        raise ValueError(f"{len(pages)} pages need {size} flat bytes, not {list(data.shape)}")
    if size == 0:
        return
    is_aligned = all(value % _VECTOR_BYTES == 0 for row in rows for value in row)
    target.launch(
        copy_pages_kernel,
        (len(pages), len(caches)),
        _table(caches[0], rows),
        data,
        pages.contiguous(),
        GATHER=gather,
        ALIGNMENT=_VECTOR_BYTES if is_aligned else 1,
        CHUNK=_CHUNK_BYTES,
    )


def _describe(caches: Sequence[Tensor]) -> tuple[_CacheRow, ...]:
    rows = []
    earlier_page_bytes = 0
    for cache in caches:
        _, heads, entries, width = cache.shape
        dense = entries * width, width, 1  # a range of heads is one run of bytes within its page
        axes = zip(cache.shape[1:], cache.stride()[1:], dense, strict=True)
        if any(size > 1 and stride != wanted for size, stride, wanted in axes):
            raise ValueError("a cache may be sliced only along its heads")
        page_bytes = heads * entries * width
        rows.append(_CacheRow(cache.data_ptr(), cache.stride(0), page_bytes, earlier_page_bytes))
        earlier_page_bytes += page_bytes
    return tuple(rows)


def _table(first_cache: Tensor, rows: tuple[_CacheRow, ...]) -> Tensor:
    known: dict[tuple[_CacheRow, ...], Tensor] = _tables.setdefault(first_cache, {})
    if rows not in known:
        table = torch.tensor(rows, dtype=torch.int64, pin_memory=first_cache.is_cuda)
        known[rows] = table.to(first_cache.device, non_blocking=True)
    return known[rows]
