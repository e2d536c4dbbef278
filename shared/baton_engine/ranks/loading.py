"""From settings to a loaded rank. Whatever can be refused is refused before the long waits."""

import logging
import os
from collections.abc import Callable

import psutil
import torch

from baton_core.checkpoint import locate
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.settings import Settings
from baton_engine.blueprint import Blueprint
from baton_engine.cache.storage import Cache
from baton_engine.memory import GIB, cpu_budget
from baton_engine.ranks.rank import Rank
from baton_engine.topology import Topology
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Ops
from baton_kernels.backends import select_ops

log = logging.getLogger(__name__)


def preflight(settings: Settings, role: Role) -> tuple[Blueprint, Ops]:
    """Check from config.json alone that the worker can run here, before any weight is fetched."""
    blueprint = Blueprint.read(locate(settings.model_path, weights=False), settings, role)
    local_ranks = blueprint.layout.ranks // settings.nnodes
    ops = select_ops(blueprint.dtype, settings.cpu_threads or max(_cores() // local_ranks, 1))
    if settings.deterministic and not ops.batch_invariant:
        raise StartupError(f"--deterministic cannot be honoured by the {ops.name} ops")
    cpu_budget(blueprint, blueprint.inventory(blueprint.published_layout(), ops)).pages()
    return blueprint, ops


def open_checkpoint(blueprint: Blueprint) -> Checkpoint:
    return Checkpoint(locate(blueprint.settings.model_path, weights=True))


def load_rank(
    blueprint: Blueprint, checkpoint: Checkpoint, ops: Ops, topology: Topology, host: str
) -> Rank:
    """Returns when every rank of the worker has loaded."""
    inventory = blueprint.inventory(checkpoint.outline(), ops, topology.rank)
    pages = cpu_budget(blueprint, inventory).pages()
    model = blueprint.load(checkpoint, ops, topology, _progress(topology, inventory.weight_bytes))
    if topology.world.size > 1:
        pages = int(topology.world.all_gather(torch.tensor([pages])).min())
    cache = Cache(inventory.cache, pages, blueprint.settings.page_size, ops)
    return Rank(blueprint, topology, model, cache, host)


def _progress(topology: Topology, total: int) -> Callable[[int], None]:
    """Logs each quarter of the load, on the first rank."""
    loaded = 0

    def advance(nbytes: int) -> None:
        nonlocal loaded
        before, loaded = loaded, loaded + nbytes
        if topology.rank == 0 and 4 * loaded // total > 4 * before // total:
            log.info("loaded %d%% of %.2f GiB of weights", 100 * loaded // total, total / GIB)

    return advance


def _cores() -> int:
    """Physical cores, since two threads on one core only get in each other's way."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)
