"""A worker's cache tiers, as its KV connector drives them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton_core.generation import Tier
from baton_core.prefixes import CacheJournal
from baton_core.settings.tiers import GB
from baton_engine.config.engine_config import Fingerprint
from baton_engine.connector.compute_rate import ComputeRate
from baton_engine.connector.disk_tier import DiskStats, DiskTier
from baton_engine.connector.host_index import HostIndex
from baton_engine.connector.host_tier import HostSaves, HostSource
from baton_engine.connector.prefetch import Prefetcher
from baton_engine.ranks.rank import Rank
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.stats import SchedulerStats
from baton_engine.tiers.folder import bytes_on_disk
from baton_engine.tiers.limits import slice_pages
from baton_engine.tiers.page_files import file_bytes, namespace_of
from baton_proto.v1.worker_pb2 import WorkerStatus


@dataclass
class _SharedTiers:
    """What the replicas that share a host tier have in common."""

    index: HostIndex
    source: HostSource
    disk: DiskTier | None = None
    prefetcher: Prefetcher | None = None

    def withdraw(self, keys: list[bytes]) -> None:
        self.index.withdraw(keys)
        if self.disk:
            self.disk.withdraw(keys)


class Tiers:
    def __init__(
        self,
        leader: Rank,
        fingerprint: Fingerprint,
        schedulers: list[Scheduler],
        stats: SchedulerStats,
        journal: CacheJournal,
        wake: Callable[[], None],
    ) -> None:
        assert leader.tiers
        self._ranks = leader.tiers
        self._config = leader.config
        self._cache = leader.cache
        self._namespace = namespace_of(_page_meaning(leader, fingerprint))
        self._schedulers = schedulers
        self._hit_tokens = stats.tier_hit_tokens
        self._journal = journal
        self._wake = wake
        self._disk_stats = DiskStats()
        self._rate = ComputeRate(on_gpu=leader.config.device.type == "cuda")
        firsts = [self._ranks.layout.first_replica(replica) for replica in range(len(schedulers))]
        self._shared = {first: self._open(first) for first in dict.fromkeys(firsts)}
        self._of_replica = [self._shared[first] for first in firsts]
        self._disks = [shared.disk for shared in self._shared.values() if shared.disk]
        self._saves = [
            HostSaves(scheduler.kv, shared.index, self._save_pages(), shared.withdraw)
            for scheduler, shared in zip(schedulers, self._of_replica, strict=True)
        ]
        for scheduler, shared in zip(schedulers, self._of_replica, strict=True):
            if shared.prefetcher:
                scheduler.is_prefetching = shared.prefetcher.holds_back

    @property
    def is_writing(self) -> bool:
        """Whether pages are still on their way to a tier."""
        is_saving = any(saves.is_busy for saves in self._saves)
        return is_saving or any(disk.is_writing for disk in self._disks)

    @property
    def awaits_reports(self) -> bool:
        return any(disk.awaits_reports for disk in self._disks)

    def offer(self, sequence: Sequence, evict_to: Tier | None) -> None:
        """Become the first source of a sequence that has just been queued."""
        shared = self._of_replica[sequence.dp_rank]
        scheduler = self._schedulers[sequence.dp_rank]
        sequence.kv_sources.insert(0, shared.source)
        if evict_to:
            _evict(sequence, scheduler, shared, evict_to)
        if shared.prefetcher:
            shared.prefetcher.start(sequence, scheduler)

    def cancel(self, sequence: Sequence) -> None:
        if prefetcher := self._of_replica[sequence.dp_rank].prefetcher:
            prefetcher.stop(sequence)

    def before_scheduling(self) -> None:
        for saves in self._saves:
            saves.choose()

    def add_to(self, plan: StepPlan) -> None:
        for saves, own in zip(self._saves, plan.replicas, strict=True):
            saves.add_to(own)
            plan.awaits_pages |= saves.is_busy
        for shared in self._shared.values():
            if shared.disk and shared.prefetcher:
                shared.prefetcher.stop_admitted()
                shared.disk.add_to(plan)

    def apply(self, plan: StepPlan, reports: list[RankReport], seconds: float) -> None:
        tokens = (sum(each.prompt_tokens for each in own.segments) for own in plan.replicas)
        self._rate.observe(max(tokens), seconds)
        for replica, saves in enumerate(self._saves):
            saves.apply([reports[rank] for rank in self._config.layout.replica_ranks(replica)])
        for disk in self._disks:
            disk.apply(reports)

    def flush_host(self) -> None:
        for shared in self._shared.values():
            shared.index.withdraw(None)

    async def flush_disk(self) -> None:
        """Raises `OSError` if files remain."""
        for removal in [disk.withdraw(None) for disk in self._disks]:
            if failure := (await removal).failure:
                raise OSError(failure)

    def status(self) -> WorkerStatus:
        stats = self._disk_stats
        status = WorkerStatus(
            host_tier_replicas=self._ranks.layout.replicas_per_tier,
            disk_errors=stats.errors,
            disk_timeouts=stats.timeouts,
        )
        for first, shared in self._shared.items():
            nodes = len(self._ranks.layout.disk_ranks(first))
            for pool, shape in zip(shared.index.pools, self._ranks.shapes, strict=True):
                status.tier_capacity_bytes["host"] += nodes * pool.size * shape.held_bytes
                status.tier_used_bytes["host"] += nodes * pool.filled * shape.held_bytes
        if self._ranks.disk:
            status.tier_capacity_bytes["disk"] = self._disk_bytes
            status.tier_used_bytes["disk"] = stats.used_bytes or self._ranks.disk.used_bytes
        return status

    @property
    def _disk_bytes(self) -> int:
        return int(self._config.settings.hicache_storage_size * GB)

    def _open(self, first_replica: int) -> _SharedTiers:
        ranks = self._ranks
        counts = dict(zip(self._cache.groups, ranks.slot_counts, strict=True))
        index = HostIndex(counts, self._cache.page_size)
        record = partial(self._journal.record, first_replica)
        index.pools[index.main_group].on_change = partial(record, tier="host")
        self._hit_tokens["host"] = 0
        shared = _SharedTiers(index, HostSource(index, self._hit_tokens))
        if ranks.disk is None:
            return shared
        self._hit_tokens["disk"] = 0
        main_bytes = bytes_on_disk(file_bytes(ranks.shapes[index.main_group]))
        shared.disk = DiskTier(
            index,
            self._namespace,
            ranks.layout.disk_ranks(first_replica),
            ranks.disk,
            self._disk_bytes // main_bytes,
            self._disk_stats,
            self._wake,
        )
        shared.disk.on_change = partial(record, tier="disk")
        read_pages = slice_pages(max(shape.held_bytes for shape in ranks.shapes))
        shared.prefetcher = Prefetcher(shared.disk, read_pages, self._rate, self._wake)
        return shared

    def _save_pages(self) -> list[int]:
        """As many as give each rank one slice."""
        layout = self._ranks.layout
        ranks = range(self._config.layout.ranks)
        return [
            slice_pages(size) * min(len(layout.twins(rank, shape.heads)) for rank in ranks)
            for size, shape in zip(self._cache.page_bytes, self._ranks.shapes, strict=True)
        ]


def _evict(sequence: Sequence, scheduler: Scheduler, shared: _SharedTiers, tier: Tier) -> None:
    """Only what that tier has leaves the faster ones."""
    keys: list[bytes] = []
    scheduler.kv.extend_keys(keys, sequence.tokens, sequence.caller.cache_salt)
    index = shared.index
    pools = scheduler.kv.pools
    if tier == "host":
        keys = [key for key in keys if (index.main_group, key) in index]
    else:
        keys = [key for key in keys if shared.disk and key in shared.disk]
        pools = pools + index.pools
    for pool in pools:
        pool.withdraw_keys(keys)


def _page_meaning(leader: Rank, fingerprint: Fingerprint) -> dict[str, str]:
    """All that decides the bytes of a file, beside its tokens and their cache salt.

    That includes the arithmetic, or a worker that promises the same bits would get another's.
    """
    config = leader.config
    buffers = (f"{each.name} {each.width} {each.dtype}" for each in leader.cache.shard)
    return fingerprint.entries | {
        "weights": fingerprint.weights_digest,
        "buffers": ", ".join(buffers),
        "kernels": leader.cache.ops.name,
        "exact": str(leader.cache.ops.batch_invariant and not config.all_reduces),
    }
