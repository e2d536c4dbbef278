"""How many pages a host tier gets. Workers and `baton plan` both use this arithmetic."""

import logging
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import torch

from baton_core.errors import StartupError
from baton_core.settings.tiers import GB
from baton_core.shared_gpu import workers_on_gpu
from baton_engine.cache.pools import pool_sizes
from baton_engine.config.memory import MemoryBudget, machine_bytes
from baton_engine.tiers.folder import bytes_on_disk
from baton_engine.tiers.layout import PageShape, TierLayout
from baton_engine.tiers.page_files import file_bytes

log = logging.getLogger(__name__)

_MACHINE_SHARE = 0.75  # of a GPU machine's memory, which the host tiers of all its GPUs may take


@dataclass(frozen=True)
class HostTierSize:
    """Of the tier that one rank maps."""

    slot_counts: list[int]  # for each cache group
    shapes: list[PageShape]
    tokens: int
    sharers: int  # the ranks that map it

    @classmethod
    def wanted(cls, budget: MemoryBudget, pages: int, rank: int = 0) -> Self:
        """Beside a KV cache of that many pages."""
        config = budget.config
        settings = config.settings
        layout = TierLayout.of(config.layout, settings.nnodes)
        ratio = settings.hicache_ratio
        if settings.hicache_size:
            ratio = settings.hicache_size * GB / budget.cache_bytes(pages)
        scale = ratio * layout.replicas_per_tier
        pools = pool_sizes(budget.groups, pages, settings.page_size, budget.concurrency)
        shapes = layout.page_shapes(budget.inventory.cache, settings.page_size, rank)
        return cls(
            slot_counts=[ceil(size * scale) for size in pools.values()],
            shapes=list(shapes.values()),
            tokens=ceil(pages * scale) * settings.page_size,
            sharers=len(layout.sharers(rank)),
        )

    @property
    def nbytes(self) -> int:
        pairs = zip(self.slot_counts, self.shapes, strict=True)
        return sum(count * shape.held_bytes for count, shape in pairs)

    def within(self, nbytes: int) -> Self:
        scale = min(nbytes / self.nbytes, 1)
        counts = [max(int(count * scale), 1) for count in self.slot_counts]
        return replace(self, slot_counts=counts, tokens=int(self.tokens * scale))


@dataclass(frozen=True)
class TierCapacity:
    """Of a whole worker, on machines with room for it."""

    host_tier_tokens: int = 0
    host_tier_bytes: int = 0  # on each node
    disk_tier_tokens: int = 0

    @classmethod
    def of(cls, budget: MemoryBudget, pages: int) -> Self:
        settings = budget.config.settings
        if not (pages and settings.has_host_tier):
            return cls()
        size = HostTierSize.wanted(budget, pages)
        layout = TierLayout.of(budget.config.layout, settings.nnodes)
        tiers = layout.layout.dp_size // layout.replicas_per_tier
        disk_tokens = 0
        if settings.has_disk_tier:
            disk_tokens = int(settings.hicache_storage_size * GB / _disk_token_bytes(budget, size))
        return cls(size.tokens * tiers, size.nbytes * layout.node_size // size.sharers, disk_tokens)


def _disk_token_bytes(budget: MemoryBudget, size: HostTierSize) -> float:
    """What each further token of a long prefix takes. Windows count only if that is all."""
    shapes = dict(zip(budget.groups, size.shapes, strict=True))
    growing = {group: shape for group, shape in shapes.items() if group.window is None}
    return sum(
        bytes_on_disk(file_bytes(shape)) / group.page_tokens(budget.config.settings.page_size)
        for group, shape in (growing or shapes).items()
    )


def local_host_tier(budget: MemoryBudget, pages: int, rank: int) -> HostTierSize:
    """As much of the wanted size as this machine has room for. A smaller tier only hits less."""
    wanted = HostTierSize.wanted(budget, pages, rank)
    if budget.config.settings.hicache_size and wanted.nbytes > machine_bytes():
        raise StartupError(
            f"--hicache-size asks for {wanted.nbytes / GB:,.1f} GB here, but this machine has "
            f"{machine_bytes() / GB:,.1f} GB"
        )
    if budget.dedicated:
        ranks = torch.cuda.device_count() * workers_on_gpu()
        room = int(machine_bytes() * _MACHINE_SHARE) // ranks
    else:
        room = budget.spare_bytes(pages)
    return wanted.within(room * wanted.sharers)


def log_host_tier(size: HostTierSize, budget: MemoryBudget, pages: int) -> None:
    settings = budget.config.settings
    wanted = HostTierSize.wanted(budget, pages)
    log.info("the host tier holds %d tokens in %.2f GB", size.tokens, size.nbytes / GB)
    if size.tokens < 0.99 * wanted.tokens:
        log.warning("memory has no room for a host tier of %.2f GB", wanted.nbytes / GB)
    if size.tokens <= pages * settings.page_size and not settings.has_disk_tier:
        log.warning("the host tier is no larger than the KV cache, of which it holds a copy")
