"""The tensors of one rank's KV cache. The back end chooses their layout in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from baton_engine.cache.description import Buffer, KVShard, page_bytes, split_by_group
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.pools import UNLIMITED, Concurrency, pool_sizes
from baton_engine.distributed.devices import upload
from baton_kernels import Ops, Paged, PagedShape


class KVCache:
    def __init__(
        self,
        shard: KVShard,
        pages: int,
        page_size: int,
        ops: Ops,
        concurrency: Concurrency = UNLIMITED,
    ) -> None:
        """It holds `pages` × `page_size` tokens."""
        self.shard = shard
        self.groups = split_by_group(shard)
        self.pages = pages
        self.pool_sizes = pool_sizes(self.groups, pages, page_size, concurrency)
        self.page_size = page_size
        self.page_bytes = [page_bytes(own, page_size) for own in self.groups.values()]
        self.ops = ops
        # Called with a layer's prefix, once the kernels that write its KV are launched.
        self.on_layer_written: Callable[[str], object] = lambda prefix: None
        self._tensors: dict[str, Paged] = {}
        # Slicing every buffer again would take longer than launching the copy.
        self._views: dict[tuple[str, range], list[Tensor]] = {}
        for group, own in self.groups.items():
            for _, buffers in groupby(own, key=lambda buffer: buffer.layer):
                self._allocate(group, list(buffers))

    def __getitem__(self, buffer: Buffer) -> Paged:
        return self._tensors[buffer.name]

    @contextmanager
    def telling(self, on_layer_written: Callable[[str], object]) -> Iterator[None]:
        """Call that for each layer that is written during the block."""
        outer = self.on_layer_written
        self.on_layer_written = on_layer_written
        try:
            yield
        finally:
            self.on_layer_written = outer

    def slots(self, group: CacheGroup, pages: Tensor, positions: Tensor) -> Tensor:
        """Where the tokens at `positions` write, given the page of each."""
        offsets = positions % group.page_tokens(self.page_size)
        if group.tokens_per_entry == 1:
            return pages * self.page_size + offsets
        slots = pages * self._entries(group) + offsets // group.tokens_per_entry
        ends_entry = (offsets + 1) % group.tokens_per_entry == 0
        return slots.where(ends_entry, self.spare_slot(group))

    def spare_page(self, group: CacheGroup) -> int:
        """One beyond the pool, which takes the writes that nobody is to read."""
        return self.pool_sizes[group]

    def spare_slot(self, group: CacheGroup) -> int:
        return self.spare_page(group) * self._entries(group)

    def read_pages(self, pages: list[int], shard: KVShard, data: Tensor | None = None) -> Tensor:
        """A copy of that shard of the pages, which must be within one cache group, in `data`.

        The bytes are the same on every back end: for each buffer in turn, its values and then its
        scales, each as [pages, heads, entries, width].
        """
        if data is None:
            size = len(pages) * page_bytes(shard, self.page_size)
            data = torch.empty(size, dtype=torch.uint8, device=self.ops.device)
        self._copy(pages, shard, data, gather=True)
        return data

    def write_pages(self, pages: list[int], shard: KVShard, data: Tensor) -> None:
        """Write what `read_pages` gave for the same shard, here or on another rank."""
        self._copy(pages, shard, data, gather=False)

    def part_bytes(self, shard: KVShard) -> list[int]:
        """What one head of one page takes, in each part of the bytes that `read_pages` gives."""
        return [view[0, 0].numel() for item in shard.items() for view in self._byte_views(*item)]

    def _entries(self, group: CacheGroup) -> int:
        return group.page_entries(self.page_size)

    def _allocate(self, group: CacheGroup, buffers: list[Buffer]) -> None:
        """Left empty: on a CPU, a page costs no memory until it or a neighbour is written."""
        shapes = [PagedShape(len(self.shard[each]), each.width, each.dtype) for each in buffers]
        tensors = self.ops.allocate_kv(self.spare_page(group) + 1, self._entries(group), shapes)
        for buffer, paged in zip(buffers, tensors, strict=True):
            self._tensors[buffer.name] = paged

    def _copy(self, pages: list[int], shard: KVShard, data: Tensor, *, gather: bool) -> None:
        index = upload(torch.tensor(pages, dtype=torch.int32), self.ops.device)
        views = [view for item in shard.items() for view in self._byte_views(*item)]
        self.ops.copy_pages(views, index, data, gather=gather)

    def _byte_views(self, buffer: Buffer, heads: range) -> list[Tensor]:
        key = buffer.name, heads
        if key not in self._views:
            paged = self[buffer]
            first = heads.start - self.shard[buffer].start
            own = slice(first, first + len(heads))
            parts = [part for part in (paged.values, paged.scales) if part is not None]
            self._views[key] = [part.view(torch.uint8)[:, own] for part in parts]
        return self._views[key]
