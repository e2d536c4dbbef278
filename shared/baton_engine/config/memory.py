"""How many pages a rank gets. Workers and `baton plan` both use this arithmetic."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from math import lcm
from pathlib import Path
from typing import Self

import psutil
import torch

from baton_core.errors import StartupError
from baton_core.shared_gpu import workers_on_gpu
from baton_engine.cache.description import page_bytes, split_by_group
from baton_engine.cache.groups import CacheGroup
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.overhead import Overhead
from baton_engine.weights.loader import Inventory

GIB = 2**30
# Memory on a CPU is shared with everything else, so the cache does not take all that it could.
_CPU_CACHE_BYTES = 4 * GIB
_CPU_CACHE_TOKENS = 2**18
_SMALLEST_CHUNK = 512  # below this, a smaller chunk frees next to nothing
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of one rank."""

    config: EngineConfig
    inventory: Inventory
    device_bytes: int  # a GPU's memory, or the rank's part of the machine's
    dedicated: bool  # whether it is a GPU's, which the cache should fill
    workers: int = 1  # that share the GPU equally, each with its own --mem-fraction-static

    @property
    def overhead(self) -> Overhead:
        if not self.dedicated:
            return Overhead()
        return Overhead.of(self.config, self._page_bytes, shares_gpu=self.workers > 1)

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
    def token_bytes(self) -> int:
        return self._page_bytes // self.config.settings.page_size

    @property
    def groups(self) -> list[CacheGroup]:
        return list(split_by_group(self.inventory.cache))

    @property
    def _page_bytes(self) -> int:
        """Of one page in every cache group."""
        return page_bytes(self.inventory.cache, self.config.settings.page_size)

    def transfer_bytes(self, tokens: int) -> int:
        """What a rank receives when that many tokens are handed off."""
        page_size = self.config.settings.page_size
        total = 0
        for group, shard in split_by_group(self.inventory.cache).items():
            pages = self.pages_for(tokens) - group.first_page(tokens, page_size)
            total += pages * page_bytes(shard, page_size)
        return total

    def with_chunk_size(self, chunk_size: int) -> Self:
        return replace(self, config=replace(self.config, chunk_size=chunk_size))

    def fitted(self) -> Self:
        """The budget to build a rank by, whose config may have a smaller `chunk_size`.

        Beside prefill workers, a decode worker computes a long prompt only if its hand-off fails.
        That is rare, so it gets the largest chunks that cost no cache. So does a worker that was
        given no limit, which a GPU could not honour.
        """
        config = self.config
        takes_over = config.role == "decode" and config.settings.prefill_workers
        if not (self.dedicated and (takes_over or config.chunk_size == sys.maxsize)):
            return self
        wanted_bytes = self._static_bytes
        if tokens := config.settings.max_total_tokens:
            cache_bytes = (self.pages_for(tokens) + 1) * self._page_bytes
            wanted_bytes = min(wanted_bytes, self.inventory.weight_bytes + cache_bytes)
        budget = self
        while budget._bytes_beside_overhead < wanted_bytes:
            if budget.config.chunk_size <= _SMALLEST_CHUNK:
                break
            budget = self.with_chunk_size(_power_of_two_below(budget.config.chunk_size))
        return budget

    def pages(self) -> int:
        """For each cache group. Raises `StartupError`, saying what to change, if none fit."""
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
        """In pages, less the spare page."""
        return (self.usable_bytes - self.inventory.weight_bytes) // self._page_bytes - 1

    def _least_pages(self) -> int:
        return self.config.pages_held(self.config.settings.context_length or 2, self.groups)

    def _check_page_size(self) -> None:
        multiple = lcm(*(group.tokens_per_entry for group in self.groups))
        if self.config.settings.page_size % multiple:
            raise StartupError(f"this model needs a --page-size that is a multiple of {multiple}")

    def _pages_wanted(self, room: int, least: int) -> int:
        if tokens := self.config.settings.max_total_tokens:
            return self.pages_for(tokens)
        if self.dedicated:
            return room
        modest = self.pages_for(min(_CPU_CACHE_BYTES // self.token_bytes, _CPU_CACHE_TOKENS))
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
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    local_ranks = config.layout.ranks // config.settings.nnodes
    return MemoryBudget(config, inventory, total // local_ranks, dedicated=False)
