"""Copies between scattered cache pages and the contiguous buffers of the hand-off."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Pointer, Scalar
from baton_kernels.gpu.target import Target, cdiv
from baton_kernels.reference import split_pages

_CHUNK_BYTES = 8192  # four 16-byte loads in flight for each thread


@triton.jit
def copy_pages_kernel(
    cache: Pointer,
    packed: Pointer,
    pages: Pointer,
    page_stride: Scalar,
    page_bytes: Scalar,
    GATHER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    present = offsets < page_bytes
    in_cache = cache + tl.load(pages + index).to(tl.int64) * page_stride + offsets
    in_packed = packed + index * page_bytes + offsets
    if GATHER:
        tl.store(in_packed, tl.load(in_cache, present), present)
    else:
        tl.store(in_cache, tl.load(in_packed, present), present)


def copy_pages(
    target: Target, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
) -> None:
    for cache, piece in zip(caches, split_pages(data, caches, len(pages)), strict=True):
        _copy(target, cache, pages, piece, gather=gather)


def _copy(target: Target, cache: Tensor, pages: Tensor, packed: Tensor, *, gather: bool) -> None:
    page = cache[0]  # a range of heads is one run of bytes within its page
    if not page.is_contiguous():
        raise ValueError("a cache may be sliced only along its heads")
    target.launch(
        copy_pages_kernel,
        (len(pages), cdiv(page.numel(), _CHUNK_BYTES)),
        cache,
        packed,
        pages.contiguous(),
        cache.stride(0),
        page.numel(),
        GATHER=gather,
        CHUNK=_CHUNK_BYTES,
    )
