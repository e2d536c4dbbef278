"""Faults that servers of V3.2 have shipped, each planted for as long as its context lasts."""

from dataclasses import replace
from unittest.mock import patch

import torch

from baton_core.prefixes import page_keys
from baton_engine.cache.storage import KVCache
from baton_engine.models.batch import Batch
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.pages import PagePool
from baton_gateway.calls import dsml
from baton_kernels.cpu import CpuOps
from baton_kernels.reference import Ops


def not_handed_over(name):
    """Buffers whose names contain `name` keep whatever their pages held before."""
    restore = KVCache.write_pages

    def restore_the_rest(cache, pages, shard, data):
        skipped = {buffer: heads for buffer, heads in shard.items() if name in buffer.name}
        assert skipped
        before = cache.read_pages(pages, skipped)
        restore(cache, pages, shard, data)
        restore(cache, pages, skipped, before)

    return patch.object(KVCache, "write_pages", restore_the_rest)


def pages_keyed_by_their_own_tokens():
    """So a page is reused behind another beginning."""

    def extend_keys(manager, keys, tokens, cache_salt):
        size = manager.page_size
        for start in range(len(keys) * size, len(tokens) - size, size):
            keys.append(next(page_keys(tokens[start : start + size + 1], size, 1)))

    return patch.object(KVCacheManager, "extend_keys", extend_keys)


def pages_listed_after_reuse():
    """A cached page is given to the next request, and stays under its old key."""

    def take(pool):
        cached = pool._in_sessions or pool._evictable
        return cached.popitem()[0] if cached else pool._blank.pop()

    return patch.object(PagePool, "take_free_page", take)


def wrong_positions(rank):
    """One context-parallel rank rotates its queries as if they came one token later."""
    rotate = Batch.rotate_

    def rotate_late(batch, x, rotary):
        if batch.context.size > 1 and batch.context.rank == rank:
            batch = replace(batch, own_positions=batch.own_positions + 1)
        rotate(batch, x, rotary)

    return patch.object(Batch, "rotate_", rotate_late)


def no_blank_lines():
    return patch.object(dsml, "_V32_DESCRIPTION", dsml._V32_DESCRIPTION.replace("\n\n", "\n"))


class MaskingWithZero(CpuOps):
    """A router to which a dropped group's experts score 0, and so beat any that score less."""

    replays = False

    def route_grouped(self, *operands, **options):
        with patch("baton_kernels.reference.experts.inf", 0.0):
            return Ops.route_grouped(self, *operands, **options)


class Jittery(CpuOps):
    """No fault, but a GPU's manners: each product is rounded to bfloat16, and never alike twice."""

    batch_invariant = False
    replays = False

    def linear(self, *operands, **options):
        product = super().linear(*operands, **options)
        return product.mul_(torch.rand(product.shape).sub_(0.5).mul_(2**-7).add_(1))
