"""Each role's memory and capacity, by the arithmetic that its workers will use."""

import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from baton_cli.nodes import assign_nodes
from baton_cli.placement import share_one_gpu
from baton_core.errors import StartupError
from baton_core.layout import Layout, Role
from baton_core.settings import Settings
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.host_tier import TierCapacity
from baton_engine.config.memory import MemoryBudget
from baton_engine.weights.loader import Inventory
from baton_kernels import Ops

_GPU = torch.device("cuda")  # only its name is used


@dataclass(frozen=True)
class Hardware:
    device: str
    device_bytes: int
    gpus_per_node: int
    bandwidth: float  # in bytes a second


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    request_tokens: int


@dataclass(frozen=True)
class Alternative:
    """A layout that fits."""

    flags: str  # to add at the end of the command
    devices: int
    tokens: int  # that all the replicas of a decode worker hold


@dataclass(frozen=True)
class WorkerPlan:
    role: Role
    workers: int
    ranks: int
    dp_size: int
    cp_size: int
    nodes: int  # that a worker spans
    weight_bytes: int  # these eight are for one rank
    cache_bytes: int
    activation_bytes: int
    graph_bytes: int
    transfer_buffer_bytes: int
    runtime_bytes: int
    bytes_per_token: int
    window_bytes: int  # that each running request holds beside those
    tokens: int  # that fit in each data-parallel replica
    context_length: int
    chunk_size: int  # of each replica, or -1 for no limit
    is_chunk_lowered: bool
    concurrent_requests: int  # in a worker
    handoff_bytes: int  # that the ranks of one replica receive for a prompt
    handoff_seconds: float
    host_tier_tokens: int  # in the whole worker
    host_tier_bytes: int  # on each of its nodes
    disk_tier_tokens: int
    problem: str | None
    alternatives: tuple[Alternative, ...] = ()
    colocated: "WorkerPlan | None" = None  # what one node runs, if it lacks room for both roles


class Planner:
    """For one model, under settings that differ only in their layout."""

    def __init__(self, folder: Path, hardware: Hardware, workload: Workload) -> None:
        self.hardware = hardware
        self._folder = folder
        self._workload = workload
        self._inventories: dict[Layout, Inventory] = {}  # each takes a pass over the model

    def plan(self, settings: Settings) -> list[WorkerPlan]:
        return [self._plan_role(settings, role) for role in dict.fromkeys(settings.roles)]

    def plan_colocated(self, settings: Settings) -> WorkerPlan | None:
        """None if the model cannot be divided as a worker with both roles would divide it."""
        try:
            return self._plan_role(settings, "decode")
        except StartupError:
            return None

    def unsharded_weight_bytes(self, settings: Settings) -> int:
        config = self._config(settings, settings.roles[-1])
        return self._inventory(replace(config, layout=Layout(1))).weight_bytes

    def nodes_needed(self, settings: Settings) -> int:
        """The fewest on which `baton serve` can place the workers."""
        devices = sum(settings.changed(nnodes=1).layout(role).ranks for role in settings.roles)
        for nnodes in range(-(-devices // self.hardware.gpus_per_node), devices):
            with suppress(StartupError):
                assign_nodes(settings.changed(nnodes=nnodes))
                return nnodes
        return devices

    def _config(self, settings: Settings, role: Role) -> EngineConfig:
        assignments = [
            each
            for each in assign_nodes(settings, self.hardware.gpus_per_node)
            if each.role == role
        ]
        nodes = max(len(each.nodes) for each in assignments)
        whole_nodes, rest = divmod(assignments[0].ranks, self.hardware.gpus_per_node)
        if not rest:  # a worker that is larger than a node spans several, whatever --nnodes says
            nodes = max(nodes, whole_nodes)
        return EngineConfig.read(self._folder, settings.changed(nnodes=nodes), role, _GPU)

    def _inventory(self, config: EngineConfig) -> Inventory:
        if config.layout not in self._inventories:
            inventory = config.inventory(config.published_layout(), Ops(config.dtype))
            self._inventories[config.layout] = inventory
        return self._inventories[config.layout]

    def _plan_role(self, settings: Settings, role: Role) -> WorkerPlan:
        sharing = len(settings.roles) if share_one_gpu(settings, self.hardware.gpus_per_node) else 1
        own = settings.changed(mem_fraction_static=settings.mem_fraction_static / sharing)
        asked = self._config(own, role)
        budget = MemoryBudget(
            asked, self._inventory(asked), self.hardware.device_bytes, True, sharing
        ).fitted()
        try:
            pages = budget.pages()
            problem = None
        except StartupError as error:
            pages = 0
            problem = str(error)
        config = budget.config
        overhead = budget.overhead
        tokens = pages * settings.page_size
        context_length = max(config.context_length(pages, budget.groups), 0)
        handed_off = self._workload.prompt_tokens - 1
        handoff_bytes = budget.transfer_bytes(handed_off) * config.layout.replica_size
        return WorkerPlan(
            role,
            settings.roles.count(role),
            **asdict(config.layout),
            nodes=config.settings.nnodes,
            weight_bytes=budget.inventory.weight_bytes,
            cache_bytes=budget.cache_bytes(pages) - budget.cache_bytes(0),
            activation_bytes=overhead.activations,
            graph_bytes=overhead.graphs,
            transfer_buffer_bytes=overhead.transfer_buffers,
            runtime_bytes=overhead.runtime,
            bytes_per_token=budget.token_bytes,
            window_bytes=budget.window_bytes,
            tokens=tokens,
            context_length=context_length,
            chunk_size=-1 if config.chunk_size == sys.maxsize else config.chunk_size,
            is_chunk_lowered=config.chunk_size < asked.chunk_size,
            concurrent_requests=self._concurrent_requests(budget, pages, context_length),
            handoff_bytes=handoff_bytes,
            handoff_seconds=handoff_bytes / self.hardware.bandwidth,
            **asdict(TierCapacity.of(budget, pages)),
            problem=problem,
        )

    def _concurrent_requests(self, budget: MemoryBudget, pages: int, context_length: int) -> int:
        """If they share no prefix."""
        config = budget.config
        tokens = self._workload.request_tokens
        if tokens > context_length:
            return 0
        fitting = pages // config.pages_held(tokens, budget.groups)
        in_replica = min(fitting, budget.concurrency.requests)
        return in_replica * config.layout.dp_size
