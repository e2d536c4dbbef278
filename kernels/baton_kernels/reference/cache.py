"""Allocating, writing, reading and copying pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.operands import CacheWrite, Norm, Paged, PagedShape, Rotation
from baton_kernels.reference.rowwise import RowwiseOps, normalise


class CacheOps(RowwiseOps):
    def allocate_kv(self, pages: int, page_size: int, shapes: Sequence[PagedShape]) -> list[Paged]:
        """The uninitialised KV buffers of one attention layer. FP8 gets its scales.

        They are allocated together so that a back end may interleave them.
        """
        buffers = []
        for shape in shapes:
            slots = (pages, shape.heads, page_size)
            values = self.empty((*slots, shape.width), shape.dtype)
            scales = None
            if shape.dtype == fp8.DTYPE:
                scales = self.empty((*slots, fp8.blocks(shape.width)), torch.float32)
            buffers.append(Paged(values, scales))
        return buffers

    def write_cache(
        self,
        cache: Paged,
        slots: Tensor,
        x: Tensor,
        *,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> None:
        """Normalise each head of x [T, heads, width], rotate it, and store it. May overwrite x.

        Slots are int32, page × page_size + offset. FP8 is scaled.
        """
        if norm is not None:
            x = normalise(x, norm)
        if rotation is not None:
            self.rotate_(x, rotation.positions, rotation.table, interleaved=rotation.interleaved)
        where = slots // cache.page_size, slice(None), slots % cache.page_size
        if cache.scales is None:
            cache.values[where] = x.to(cache.values.dtype)
        else:
            cache.values[where], cache.scales[where] = fp8.quantise(x)

    def write_caches(self, slots: Tensor, writes: Sequence[CacheWrite]) -> None:
        """`write_cache` for buffers that have the same slots and the same number of heads."""
        for write in writes:
            self.write_cache(write.cache, slots, write.x, norm=write.norm, rotation=write.rotation)

    def copy_pages(
        self, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
    ) -> None:
        """Copy int32 `pages` of each cache in turn to flat `data`, or else back from it.

        A cache is the uint8 view [pages, heads, page_size, bytes] of a tensor from `allocate_kv`,
        and may be a slice along its heads. No page may be written twice.
        """
        for cache, piece in zip(caches, split_pages(data, caches, len(pages)), strict=True):
            if gather:
                torch.index_select(cache, 0, pages, out=piece)
            else:
                cache.index_copy_(0, pages.long(), piece)


def split_pages(data: Tensor, caches: Sequence[Tensor], pages: int) -> list[Tensor]:
    """The part of `copy_pages`' flat data that belongs to each cache."""
    shapes = [torch.Size([pages, *cache.shape[1:]]) for cache in caches]
    pieces = data.split_with_sizes([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def read_span(cache: Paged, pages: Tensor, span: range) -> Tensor:
    """A span of a sequence's vectors, as float32 [heads, len(span), width]."""
    if not span:
        return torch.empty(cache.values.shape[1], 0, cache.values.shape[3], device=pages.device)
    first_page, offset = divmod(span.start, cache.page_size)
    last_page = span[-1] // cache.page_size
    pages = pages[first_page : last_page + 1]
    scales = None if cache.scales is None else cache.scales[pages]
    vectors = fp8.dequantise(cache.values[pages], scales).transpose(0, 1).flatten(1, 2)
    return vectors[:, offset : offset + len(span)]
