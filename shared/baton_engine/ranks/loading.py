"""From settings to a loaded rank. Whatever can be refused is refused before the long waits."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import psutil
import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from xxhash import xxh3_64_intdigest

from baton_core.checkpoint import locate
from baton_core.errors import StartupError
from baton_core.heap import release_heap
from baton_core.layout import Role
from baton_core.settings import Settings
from baton_core.weight_files import weight_file
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.host_tier import local_host_tier, log_host_tier
from baton_engine.config.memory import MemoryBudget, local_budget
from baton_engine.distributed.devices import select_device, using
from baton_engine.distributed.topology import Group, Topology
from baton_engine.ranks.progress import loading_progress
from baton_engine.ranks.rank import Rank
from baton_engine.tiers.rank_tiers import RankTiers
from baton_engine.weights.reading import DEFAULT_THREADS, Reader
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Ops
from baton_kernels.backends import select_ops

log = logging.getLogger(__name__)


class _LoaderConfig(BaseModel):
    """SGLang's --model-loader-extra-config. Its other keys do not apply here."""

    enable_multithread_load: bool = True
    num_threads: PositiveInt = DEFAULT_THREADS


def preflight(settings: Settings, role: Role, rank: int = 0) -> tuple[EngineConfig, Ops]:
    """Check from config.json alone that the worker can run here, before any weight is fetched."""
    reading_threads(settings)
    local_ranks = settings.layout(role).ranks // settings.nnodes
    device = select_device(settings, local_ranks, rank % local_ranks)
    config = EngineConfig.read(locate(settings.model_path, weights=False), settings, role, device)
    threads = settings.cpu_threads or max(_cores() // local_ranks, 1)
    ops = select_ops(config.dtype, device, threads, deterministic=settings.deterministic)
    if settings.deterministic and not ops.batch_invariant:
        raise StartupError(f"--deterministic cannot be honoured by the {ops.name} ops")
    budget = local_budget(config, config.inventory(config.published_layout(), ops)).fitted()
    pages = budget.pages()
    if settings.has_host_tier:
        local_host_tier(budget, pages, rank)
    return config, ops


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Refuses a checkpoint that lacks a tensor, or holds one too many, before any is loaded."""
    reader = Reader(reading_threads(config.settings), pins=config.device.type == "cuda")
    checkpoint = Checkpoint(locate(config.settings.model_path, weights=True), reader)
    checkpoint.warnings = config.check(checkpoint)
    return checkpoint


def load_rank(
    config: EngineConfig, checkpoint: Checkpoint, ops: Ops, topology: Topology, host: str
) -> Rank:
    """Returns when every rank of the worker has loaded."""
    _check_ranks_agree(config, topology.world)
    inventory = config.inventory(checkpoint.outline(), ops, topology.rank)
    budget = local_budget(config, inventory).fitted()
    budget = budget.with_chunk_size(_least(budget.config.chunk_size, topology.world))
    pages = _least(budget.pages(), topology.world)
    requests = _least(budget.concurrency.requests, topology.world)
    concurrency = replace(budget.concurrency, requests=requests)
    if topology.rank == 0 and budget.config.chunk_size < config.chunk_size:
        log.info(
            "prompts are computed in chunks of %d tokens, since larger ones would take memory from "
            "the KV cache",
            budget.config.chunk_size,
        )
    config = budget.config
    if topology.rank == 0:
        for warning in (*config.model.warnings, *checkpoint.warnings):
            log.warning("%s", warning)
    with using(config.device):
        with (
            checkpoint.hashes.while_loading(inventory.tensors, topology.world) as on_read,
            loading_progress(inventory.weight_bytes, topology.world) as progress,
            _sharing(config, checkpoint, ops, topology.rank, inventory.weight_bytes),
        ):
            model = config.load(checkpoint, ops, topology, progress, on_read)
        release_heap()
        if config.device.type == "cuda":
            _release_pinned_memory()
        cache = KVCache(inventory.cache, pages, config.settings.page_size, ops, concurrency)
        tiers = _open_tiers(budget, topology, cache) if config.settings.has_host_tier else None
        return Rank(config, topology, model, cache, host, tiers=tiers)


@torch.inference_mode()
def _open_tiers(budget: MemoryBudget, topology: Topology, cache: KVCache) -> RankTiers:
    size = local_host_tier(budget, cache.pages, topology.rank)
    if topology.rank == 0:
        log_host_tier(size, budget, cache.pages)
    counts = [_least(count, topology.world) for count in size.slot_counts]
    return RankTiers(budget.config.settings, topology, cache, counts)


def reading_threads(settings: Settings) -> int:
    try:
        loader = _LoaderConfig.model_validate_json(settings.model_loader_extra_config or "{}")
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(map(str, (*first["loc"], first["msg"])))
        raise StartupError(f"--model-loader-extra-config: {cause}") from None
    return loader.num_threads if loader.enable_multithread_load else 1


def _release_pinned_memory() -> None:
    """torch would keep it for reuse, and nothing later needs blocks as large as the weights'."""
    torch._C._host_emptyCache()


def _check_ranks_agree(config: EngineConfig, world: Group) -> None:
    """Each node has its own flags and files. A difference in these would change answers unseen."""
    choices = {
        "--init-expert-location or --ep-num-redundant-experts": config.expert_slots,
        "--quantization": config.settings.quantization,
        "--collectives": config.all_reduces,
        "their cache tiers": (config.settings.has_host_tier, config.settings.has_disk_tier),
    }
    for flags, choice in choices.items():
        digest = torch.tensor([xxh3_64_intdigest(str(choice).encode()) >> 1])
        if world.size > 1 and len(world.all_gather(digest).unique()) > 1:
            raise StartupError(f"the nodes of this worker differ in {flags}")


def _least(number: int, world: Group) -> int:
    """Among the ranks, whose shards and devices may differ."""
    return int(world.all_gather(torch.tensor([number])).min()) if world.size > 1 else number


def _sharing(
    config: EngineConfig, checkpoint: Checkpoint, ops: Ops, rank: int, size: int
) -> AbstractContextManager[None]:
    if path := weight_file(config.layout, rank):
        contents = f"{checkpoint.files.stamp()} {config.page_meaning()} {config.expert_slots}"
        return ops.sharing_weights(path, size, contents)
    return nullcontext()


def _cores() -> int:
    """Physical cores, since two threads on one core only get in each other's way."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)
