"""How many pages a rank gets. Workers and `baton plan` both use this arithmetic."""

from contextlib import suppress
from dataclasses import dataclass
from math import lcm
from pathlib import Path

import psutil
import torch

from baton_core.errors import StartupError
from baton_engine.cache.description import page_bytes, split_by_group
from baton_engine.cache.groups import CacheGroup
from baton_engine.config.engine_config import EngineConfig
from baton_engine.weights.loader import Inventory

GIB = 2**30
# Memory on a CPU is shared with everything else, so the cache does not take all that it could.
_CPU_CACHE_BYTES = 4 * GIB
_CPU_CACHE_TOKENS = 2**18
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of one rank."""

    config: EngineConfig
    inventory: Inventory
    device_bytes: int  # a GPU's memory, or the rank's part of the machine's
    dedicated: bool  # whether the cache should fill it

    @property
    def usable_bytes(self) -> int:
        return int(self.device_bytes * self.config.settings.mem_fraction_static)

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

    def pages(self) -> int:
        """For each cache group. Raises `StartupError`, saying what to change, if none fit."""
        settings = self.config.settings
        weights = self.inventory.weight_bytes
        self._check_page_size()
        room = (self.usable_bytes - weights) // self._page_bytes - 1  # less the spare page
        least = self.config.pages_held(settings.context_length or 2, self.groups)
        if room < 1:
            raise StartupError(
                f"the model is too large for memory: each {self.config.role} rank needs "
                f"{weights / GIB:,.1f} GiB for weights and may use {self.usable_bytes / GIB:,.1f} "
                f"GiB; {self._more_memory()}"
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

    def _more_memory(self) -> str:
        if self.dedicated:
            return "raise --tp-size or --mem-fraction-static"
        return "use --prefill-workers 0, a higher --mem-fraction-static or a larger machine"


def local_budget(config: EngineConfig, inventory: Inventory) -> MemoryBudget:
    """A rank has its GPU to itself, but shares the memory of a machine or a container."""
    if config.device.type == "cuda":
        total = torch.cuda.get_device_properties(config.device).total_memory
        return MemoryBudget(config, inventory, total, dedicated=True)
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    local_ranks = config.layout.ranks // config.settings.nnodes
    return MemoryBudget(config, inventory, total // local_ranks, dedicated=False)
