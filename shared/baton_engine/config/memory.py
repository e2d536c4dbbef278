"""How many pages a rank gets. Workers and `baton plan` both use this arithmetic."""

import sys
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil
import torch

from baton_core.errors import StartupError
from baton_core.shared_gpu import workers_on_gpu
from baton_engine.cache.description import page_bytes, split_by_group, token_bytes
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.pools import Concurrency, pool_sizes
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.overhead import Overhead
from baton_engine.weights.loader import Inventory

GIB = 2**30
# Memory on a CPU is shared with everything else, so the cache does not take all that it could.
_CPU_CACHE_BYTES = 4 * GIB
_CPU_CACHE_TOKENS = 2**18
_SMALLEST_CHUNK = 512  # below this, a smaller chunk frees next to nothing
# Running requests' windows get at most this share of the KV cache, and so do those of one step.
_WINDOW_SHARE = 1 / 3
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of one rank."""

    config: EngineConfig
    inventory: Inventory
    device_bytes: int  # a GPU's memory, or the rank's part of the machine's
    dedicated: bool  # whether it is a GPU's, which the cache should fill
    workers: int = 1  # that share the GPU equally, each with its own --mem-fraction-static

    @cached_property
    def overhead(self) -> Overhead:
        if not self.dedicated:
            return Overhead()
        return Overhead.of(self.config, self.inventory.cache, shares_gpu=self.workers > 1)

    @property
    def usable_bytes(self) -> int:
        """What the weights and the cache may take together."""
        return max(min(self._static_bytes, self._bytes_beside_overhead), 0)

    @property
    def _static_bytes(self) -> int:
        return int(self.device_bytes * self.config.settings.mem_fraction_static)

    @property
    def _bytes_beside_overhead(self) -> int:
        return self.device_bytes // self.workers - self.overhead.total

    @property
    def _bytes_for_cache(self) -> int:
        return self.usable_bytes - self.inventory.weight_bytes

    @property
    def token_bytes(self) -> int:
        return token_bytes(self.inventory.cache)

    @property
    def window_bytes(self) -> int:
        """What a running request holds in windows, beside the groups that grow with its length."""
        page_size = self.config.settings.page_size
        return sum(group.window_pages(page_size) * size for group, size in self._windows.items())

    @property
    def groups(self) -> list[CacheGroup]:
        return list(self._page_bytes)

    @cached_property
    def _page_bytes(self) -> dict[CacheGroup, int]:
        page_size = self.config.settings.page_size
        shards = split_by_group(self.inventory.cache)
        return {group: page_bytes(shard, page_size) for group, shard in shards.items()}

    @property
    def _windows(self) -> dict[CacheGroup, int]:
        """The bytes of a page in each group that has a window, unless all have one."""
        windows = {group: size for group, size in self._page_bytes.items() if group.window}
        return windows if len(windows) < len(self._page_bytes) else {}

    @cached_property
    def concurrency(self) -> Concurrency:
        """Fewer requests run at once, rather than their windows limiting a request's length."""
        requests = self.config.max_running
        if self.window_bytes:
            affordable = int(self._bytes_for_cache * _WINDOW_SHARE) // self.window_bytes
            requests = max(min(requests, affordable), 1)
        return Concurrency(requests, self.config.step_tokens)

    def cache_bytes(self, pages: int, concurrency: Concurrency | None = None) -> int:
        """Of a KV cache of that many pages, with each group's spare one."""
        page_size = self.config.settings.page_size
        pools = pool_sizes(self.groups, pages, page_size, concurrency or self.concurrency)
        return sum((pools[group] + 1) * size for group, size in self._page_bytes.items())

    def spare_bytes(self, pages: int) -> int:
        """What the weights and a KV cache of that many pages leave of the usable memory."""
        return self._bytes_for_cache - self.cache_bytes(pages)

    def transfer_bytes(self, tokens: int) -> int:
        """What a rank receives when that many tokens are handed off."""
        page_size = self.config.settings.page_size
        return sum(
            len(group.pages_to_load(0, tokens, page_size)) * size
            for group, size in self._page_bytes.items()
        )

    def with_chunk_size(self, chunk_size: int) -> Self:
        return replace(self, config=replace(self.config, chunk_size=chunk_size))

    def fitted(self) -> Self:
        """The budget to build a rank by, whose config may have a smaller `chunk_size`."""
        budget = self
        while budget.config.chunk_size > _SMALLEST_CHUNK and self._costs_cache(budget):
            budget = self.with_chunk_size(_power_of_two_below(budget.config.chunk_size))
        return budget

    def _costs_cache(self, candidate: Self) -> bool:
        """Whether the candidate's chunks take memory that the KV cache has more need of.

        Beside prefill workers, a decode worker computes a long prompt only if its hand-off fails.
        That is rare, so it gets the largest chunks that cost no cache. So does a worker that was
        given no limit, which a GPU could not honour.
        """
        if candidate._step_window_bytes > max(candidate._bytes_for_cache, 0) * _WINDOW_SHARE:
            return True
        config = self.config
        takes_over = config.role == "decode" and config.settings.prefill_workers
        if not (self.dedicated and (takes_over or config.chunk_size == sys.maxsize)):
            return False
        wanted_bytes = self._static_bytes
        if tokens := config.settings.max_total_tokens:
            cache_bytes = candidate.cache_bytes(self.pages_for(tokens))
            wanted_bytes = min(wanted_bytes, self.inventory.weight_bytes + cache_bytes)
        return candidate._bytes_beside_overhead < wanted_bytes

    @property
    def _step_window_bytes(self) -> int:
        """Every token of a step is written to the groups that have a window."""
        tokens = min(self.config.step_tokens, self.config.settings.max_total_tokens or sys.maxsize)
        return self.pages_for(tokens) * sum(self._windows.values())

    def pages(self) -> int:
        """The KV cache's size. Raises `StartupError`, saying what to change, if none fit."""
        settings = self.config.settings
        self._check_page_size()
        room = self._room()
        least = self._least_pages()
        if room < least and (chunk_size := self._smaller_chunk_that_fits()):
            raise StartupError(self._chunk_advice(chunk_size))
        if room < 1:
            raise StartupError(
                f"the model is too large for memory: each {self.config.role} rank needs "
                f"{self.inventory.weight_bytes / GIB:,.1f} GiB for weights and may use "
                f"{self.usable_bytes / GIB:,.1f} GiB; {self._more_memory()}"
            )
        pages = self._pages_wanted(room, least)
        needed = max(pages, least)
        if needed > room:
            flag = "--max-total-tokens" if pages > room else "--context-length"
            raise StartupError(
                f"a cache of {needed * settings.page_size:,} tokens is too large for memory, which "
                f"holds {room * settings.page_size:,} beside the weights; lower {flag}, or "
                f"{self._more_memory()}"
            )
        if pages < least:
            raise StartupError(
                f"--max-total-tokens {settings.max_total_tokens} cannot hold one request; raise it "
                f"to {least * settings.page_size}, or lower --context-length"
            )
        return pages

    def _room(self) -> int:
        return self._pages_within(self._bytes_for_cache, self.concurrency)

    def _pages_within(self, size: int, concurrency: Concurrency) -> int:
        """−1 if not even the spare pages fit."""
        counts = range(size)
        return bisect_right(counts, size, key=lambda n: self.cache_bytes(n, concurrency)) - 1

    def _least_pages(self) -> int:
        return self.config.pages_held(self.config.settings.context_length or 2, self.groups)

    def _check_page_size(self) -> None:
        misfits = [group for group in self.groups if not group.fits(self.config.settings.page_size)]
        if misfits:
            tokens = max(group.tokens_per_entry for group in self.groups)
            raise StartupError(
                f"this model needs a --page-size that divides {tokens}, or is a multiple of it"
            )

    def _pages_wanted(self, room: int, least: int) -> int:
        if tokens := self.config.settings.max_total_tokens:
            return self.pages_for(tokens)
        if self.dedicated:
            return room
        idle = Concurrency(requests=0, step_tokens=0)
        modest = min(self._pages_within(_CPU_CACHE_BYTES, idle), self.pages_for(_CPU_CACHE_TOKENS))
        settings = self.config.settings
        if settings.has_host_tier:  # it shares this memory, and is of use only if it is the larger
            modest = min(modest, int(room / (1 + settings.hicache_ratio)))
        return min(max(modest, least), room)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.config.settings.page_size)

    def _smaller_chunk_that_fits(self) -> int | None:
        chunk_size = self.config.chunk_size
        while self.dedicated and chunk_size > _SMALLEST_CHUNK:
            chunk_size = _power_of_two_below(chunk_size)
            smaller = self.with_chunk_size(chunk_size)
            if smaller._room() >= smaller._least_pages():
                return chunk_size
        return None

    def _chunk_advice(self, chunk_size: int) -> str:
        config = self.config
        largest = chunk_size * config.layout.dp_size
        return (
            f"a step of {config.chunk_size:,} prompt tokens is too large for memory: each "
            f"{config.role} rank would need {self.overhead.activations / GIB:,.1f} GiB for its "
            f"activations; give --chunked-prefill-size {largest} or less"
        )

    def _more_memory(self) -> str:
        if not self.dedicated:
            return "use --prefill-workers 0, a higher --mem-fraction-static or a larger machine"
        if self.workers > 1:
            return "use --prefill-workers 0 with one decode worker, which has the GPU to itself"
        if self._static_bytes <= self._bytes_beside_overhead:
            return "raise --tp-size or --mem-fraction-static"
        return (
            "raise --tp-size, or lower --chunked-prefill-size or --max-running-requests, since "
            f"activations, graphs and buffers take {self.overhead.total / GIB:,.1f} GiB"
        )


def _power_of_two_below(number: int) -> int:
    return 1 << (number - 1).bit_length() - 1


def local_budget(config: EngineConfig, inventory: Inventory) -> MemoryBudget:
    """On a CPU, the ranks share the memory of a machine or a container."""
    if config.device.type == "cuda":
        total = torch.cuda.get_device_properties(config.device).total_memory
        return MemoryBudget(config, inventory, total, dedicated=True, workers=workers_on_gpu())
    local_ranks = config.layout.ranks // config.settings.nnodes
    return MemoryBudget(config, inventory, machine_bytes() // local_ranks, dedicated=False)


def machine_bytes() -> int:
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    return total
