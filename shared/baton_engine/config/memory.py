"""How many pages a rank gets. Workers and `baton plan` both use this arithmetic."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from baton_core.errors import StartupError
from baton_engine.cache.description import bytes_per_token
from baton_engine.config.engine_config import EngineConfig
from baton_engine.weights.loader import Inventory

GIB = 2**30
# Memory on a CPU is shared with everything else, so the cache does not take all that it could.
_CPU_CACHE_BYTES = 4 * GIB
_CPU_CACHE_TOKENS = 2**18
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Budget:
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
        return bytes_per_token(self.inventory.cache)

    def pages(self) -> int:
        """Raises `StartupError`, saying what to change, if the rank does not fit."""
        settings, weights = self.config.settings, self.inventory.weight_bytes
        room = (self.usable_bytes - weights) // (self.token_bytes * settings.page_size) - 1  # spare
        least = self.pages_for((settings.context_length or 2) + self.config.draft_steps)
        if room < 1:
            raise StartupError(
                f"the model is too large for memory: each {self.config.role} rank needs "
                f"{weights / GIB:,.1f} GiB for weights and may use {self.usable_bytes / GIB:,.1f} "
                f"GiB; {self._more_memory()}"
            )
        pages = self._pages_wanted(room, least)
        if (needed := max(pages, least)) > room:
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


def local_budget(config: EngineConfig, inventory: Inventory) -> Budget:
    """A rank has its GPU to itself, but shares the memory of a machine or a container."""
    if config.device.type == "cuda":
        total = torch.cuda.get_device_properties(config.device).total_memory
        return Budget(config, inventory, total, dedicated=True)
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    local_ranks = config.layout.ranks // config.settings.nnodes
    return Budget(config, inventory, total // local_ranks, dedicated=False)


def context_length(config: EngineConfig, pages: int) -> int:
    """The longest request that the model allows and the cache holds."""
    return min(
        config.context_limit,
        pages * config.settings.page_size - config.draft_steps,
    )
