"""All that one rank has of the tiers, and its part in each step."""

from concurrent.futures import Future

import torch

from baton_core.folders import cache_folder
from baton_core.settings import Settings
from baton_core.settings.tiers import GB
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import CPU
from baton_engine.distributed.topology import Topology
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_engine.tiers.copier import HostCopier
from baton_engine.tiers.disk import DiskWorker
from baton_engine.tiers.disk_jobs import DiskResult
from baton_engine.tiers.folder import PageFolder
from baton_engine.tiers.host_memory import Slots, map_slots
from baton_engine.tiers.layout import TierLayout
from baton_engine.tiers.limits import slice_pages
from baton_engine.tiers.staging import GroupSlots

_TOUCHED_BYTES = 256 << 20


class RankTiers:
    def __init__(
        self, settings: Settings, topology: Topology, cache: KVCache, slot_counts: list[int]
    ) -> None:
        """Every rank makes one at the same time. `slot_counts` are for each cache group."""
        rank = topology.rank
        self.layout = TierLayout.of(topology.layout, settings.nnodes)
        self.slot_counts = slot_counts
        self._rank = rank
        self._replica = topology.layout.replica_of(rank)
        self._disk_jobs: list[Future[DiskResult]] = []

        shapes = self.layout.page_shapes(cache.shard, cache.page_size, rank)
        sharers = self.layout.sharers(rank)
        self.shapes = list(shapes.values())
        self.slots = map_slots(self.shapes, slot_counts, sharers, topology.world)
        groups = []
        turns = []
        for shape, slots, shard in zip(self.shapes, self.slots, cache.groups.values(), strict=True):
            heads = topology.heads_of(shape.heads)
            first = heads.start - shape.held.start
            groups.append(GroupSlots(slots[:, first : first + len(heads)], cache.part_bytes(shard)))
            twins = self.layout.twins(rank, shape.heads)
            turns.append(slice(twins.index(rank), None, len(twins)))
        self.copier = HostCopier(cache, groups, turns)

        self.disk = None
        if settings.has_disk_tier and rank == sharers.start:
            root = settings.hicache_storage_dir or cache_folder("kv")
            folder = PageFolder(root.expanduser(), int(settings.hicache_storage_size * GB))
            self.disk = DiskWorker(folder, shapes, self.slots, cache.page_size)
            _touch_first_pages(cache, self.slots)
            if cache.ops.device == CPU:
                self.copier.touch_buffers()

    def begin_step(self, plan: StepPlan) -> None:
        self.copier.begin_step(plan.replicas[self._replica], computes=plan.computes)
        if self.disk:
            self._disk_jobs += map(self.disk.submit, plan.disk_jobs.get(self._rank, ()))

    def end_step(self, *, may_wait: bool) -> None:
        self.copier.end_step(may_wait=may_wait)

    def add_to(self, report: RankReport) -> None:
        report.saved = self.copier.saved
        report.received |= self.copier.restored
        done = [job for job in self._disk_jobs if job.done()]
        report.disk_results = [job.result() for job in done]
        self._disk_jobs = [job for job in self._disk_jobs if job not in done]


def _touch_first_pages(cache: KVCache, slots: list[Slots]) -> None:
    """A worker that starts warm would spend most of its first restore on page faults."""
    budget = _TOUCHED_BYTES // len(slots)
    for (group, shard), own, size in zip(
        cache.groups.items(), slots, cache.page_bytes, strict=True
    ):
        own[: budget // own[0].nbytes] = 0
        if cache.ops.device == CPU:
            pages = range(min(budget // size, cache.pool_sizes[group]))
            count = slice_pages(size)
            zeros = torch.zeros(min(count, len(pages)) * size, dtype=torch.uint8)
            for first in pages[::count]:
                some = list(pages[first : first + count])
                cache.write_pages(some, shard, zeros[: len(some) * size])
