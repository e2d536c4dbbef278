"""Builds each rank of a worker as a GPU would hold it, and runs steps on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from baton_core.network import LOOPBACK
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.memory import MemoryBudget
from baton_engine.config.overhead import Overhead
from baton_engine.ranks.rank import Rank
from baton_engine.rehearsal.collectives import TracedGroup, check_agreement
from baton_engine.rehearsal.device import META, MetaDevice
from baton_engine.rehearsal.routing import Routing, exchange_with
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.trace import RehearsalError, Trace
from baton_engine.scheduling.plan import StepPlan
from baton_engine.step.graphs import GraphCapturer
from baton_engine.weights.sources import Source
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.variants import Variant

T = TypeVar("T")


@dataclass(frozen=True)
class Rehearsal:
    """Of one rank."""

    weight_bytes: int
    cache_tokens: int
    free_bytes: int  # on the device once the rank is ready, for the activations
    chunk_size: int
    overhead: Overhead  # that its memory budget sets aside
    runner_bytes: int  # of its graphs and its request table, whatever the model's depth
    ready_variants: frozenset[Variant]
    steps: dict[SyntheticStep, Trace]
    transfer: Trace  # of pages into the cache or out of it, by the worker's role

    @property
    def late_variants(self) -> set[Variant]:
        """Each stalls the whole worker while it compiles."""
        traces = [*self.steps.values(), self.transfer]
        needed = {variant for trace in traces for variant in trace.triton_launches}
        return needed - self.ready_variants


def rehearse(
    config: EngineConfig,
    steps: Sequence[SyntheticStep],
    device_bytes: int,
    arch: int = 90,
    routing: Routing = "even",
    every_rank: bool = True,
) -> list[Rehearsal]:
    """One for each rank. Raises `RehearsalError` for what would crash or hang on real GPUs.

    With only the first rank, whose shard is never smaller than another's, no hang can show.
    """
    count = config.layout.ranks if every_rank else 1
    ranks = [MetaRank(config, rank, device_bytes, arch, routing) for rank in range(count)]
    if every_rank:
        _agree("starting", [rank.start_up for rank in ranks])
    traces = {}
    for step in steps:
        set_up, plan = step.plans(config, ranks[0].cache)
        traces[step] = [rank.run(set_up, plan) for rank in ranks]
        if every_rank:
            _agree(str(step), traces[step])
    return [
        rank.summary({step: traces[step][index] for step in steps})
        for index, rank in enumerate(ranks)
    ]


class MetaRank:
    def __init__(
        self,
        config: EngineConfig,
        rank: int,
        device_bytes: int,
        arch: int,
        routing: Routing = "even",
    ) -> None:
        config = replace(config, device=META)
        self._device = device = MetaDevice(arch)
        self._device_bytes = device_bytes
        ops = TritonOps(
            config.dtype, META, replace(device.target, deterministic=config.settings.deterministic)
        )
        outline = config.published_layout()
        self._inventory = config.inventory(outline, ops, rank)
        budget = MemoryBudget(config, self._inventory, device_bytes, dedicated=True).fitted()
        self._overhead = budget.overhead
        config = budget.config
        pages = budget.pages()
        topology = config.topology(rank, lambda members: TracedGroup(device, members, rank))
        exchange = exchange_with(config.model.expert_shape, routing)
        with device:
            model = config.load(
                _OnHost(outline), ops, topology, lambda nbytes: None, exchange=exchange
            )
            page_size = config.settings.page_size
            self.cache = KVCache(self._inventory.cache, pages, page_size, ops, budget.concurrency)
            self._loaded_bytes = device.allocated
            with device.tracing() as self.start_up:
                self._rank = Rank(config, topology, model, self.cache, LOOPBACK, _Graphs(device))
        self._ready_bytes = device.allocated

    @torch.inference_mode()
    def run(self, set_up: StepPlan, plan: StepPlan) -> Trace:
        topology = self._rank.topology
        replica = topology.layout.replica_of(topology.rank)
        runner = self._rank.runner
        with self._device:
            runner.update(set_up.replicas[replica])
            with self._device.tracing() as trace:
                runner.forward(plan, plan.replicas[replica].segments).sample({})
        return trace

    def summary(self, steps: dict[SyntheticStep, Trace]) -> Rehearsal:
        return Rehearsal(
            weight_bytes=self._inventory.weight_bytes,
            cache_tokens=self.cache.pages * self.cache.page_size,
            free_bytes=self._device_bytes - self._ready_bytes,
            chunk_size=self._rank.config.chunk_size,
            overhead=self._overhead,
            runner_bytes=self._ready_bytes - self._loaded_bytes,
            ready_variants=frozenset(self.start_up.triton_launches),
            steps=steps,
            transfer=self._transfer(),
        )

    @torch.inference_mode()
    def _transfer(self) -> Trace:
        cache = self.cache
        shard = next(iter(cache.groups.values()))
        with self._device:
            arrived = torch.empty(cache.page_bytes[0], dtype=torch.uint8, device=META)
            with self._device.tracing() as trace:
                if self._rank.config.role == "prefill":
                    cache.read_pages([0], shard)
                else:
                    cache.write_pages([0], shard, arrived)
        return trace


class _Graphs(GraphCapturer):
    """Like a CUDA graph, a replay runs no Python: it repeats what the capture did."""

    def __init__(self, device: MetaDevice) -> None:
        self._device = device

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        device = self._device
        device.capturing = True
        with device.tracing() as graph:
            outputs = function()
        device.capturing = False

        def replay() -> T:
            device.trace.replay(graph)
            return outputs

        replay()  # stands for the run that comes before a real capture
        return replay


@dataclass(frozen=True)
class _OnHost:
    """Reads behind the device's back, so that a weight which is never uploaded shows."""

    source: Source

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> torch.Tensor:
        with _disable_current_modes():
            return self.source.read(names, shape, rows)

    def dtype(self, name: str) -> torch.dtype | None:
        return self.source.dtype(name)

    def tied(self, first: str, second: str) -> tuple[str, str]:
        return self.source.tied(first, second)


def _agree(activity: str, traces: list[Trace]) -> None:
    try:
        check_agreement([trace.collectives for trace in traces])
    except RehearsalError as error:
        raise RehearsalError(f"{activity}: {error}") from None
