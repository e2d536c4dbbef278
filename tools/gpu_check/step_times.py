"""Times the steps of a four-layer V3.2 with its draft layer, at the real widths, on one device."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from baton_core.network import LOOPBACK
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.memory import GIB
from baton_engine.distributed.topology import Topology
from baton_engine.ranks.rank import Rank
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.worker import Rehearsal, rehearse
from baton_engine.scheduling.plan import SegmentOutput, StepPlan
from baton_engine.weights.formats.block_fp8 import SCALES
from baton_engine.weights.sources import Source
from baton_kernels import fp8
from baton_kernels.backends import select_ops
from baton_kernels.gpu.compilation import compile_ahead
from baton_kernels.gpu.target import Target
from tools.random_checkpoint import PUBLISHED, SIZES
from tools.rehearse import gpu_config

H100_BYTES = 81_559 * 2**20
_COSTLIEST = 10


@dataclass(frozen=True)
class Trial:
    config_json: dict[str, Any]
    batches: Sequence[int]
    context: int
    prompt_tokens: int
    repeats: int

    @property
    def steps(self) -> list[SyntheticStep]:
        decodes = [SyntheticStep(decoding=batch, context=self.context) for batch in self.batches]
        return [*decodes, SyntheticStep(prompts=1, prompt_tokens=self.prompt_tokens)]

    @property
    def config(self) -> EngineConfig:
        flags = {
            "speculative_algorithm": "EAGLE",
            "kv_cache_dtype": "fp8_e4m3",
            "page_size": 64,
            "context_length": 2 * self.prompt_tokens,
            "max_total_tokens": max(self.batches) * (self.context + 64),
        }
        config = gpu_config(self.config_json, "decode", flags)
        return replace(config, graph_batch_sizes=tuple(self.batches))

    def rehearsal(self, arch: int) -> Rehearsal:
        (rank,) = rehearse(self.config, self.steps, H100_BYTES, arch)
        return rank


# One dense layer and three of experts, since the real model is nearly all experts.
_FOUR_LAYERS = {"num_hidden_layers": 4, "first_k_dense_replace": 1}
REAL = Trial(PUBLISHED | _FOUR_LAYERS, (1, 64, 256), context=4096, prompt_tokens=8192, repeats=10)
_TINY = PUBLISHED | SIZES["tiny"] | _FOUR_LAYERS | {"vocab_size": 512}
TOY = Trial(_TINY, (1, 2, 4), context=40, prompt_tokens=80, repeats=1)


@dataclass(frozen=True)
class RandomWeights:
    """Drawn on the device, and scaled by fan-in, so that activations keep their size."""

    outline: Source
    device: torch.device

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        stack = torch.empty_like(self.outline.read(names, shape, rows), device=self.device)
        if len(shape) == 1:
            return stack.fill_(0 if names[0].endswith("bias") else 1)
        if names[0].endswith(SCALES):
            return stack.fill_((shape[1] * fp8.BLOCK) ** -0.5)
        deviation = 1 if stack.dtype == fp8.DTYPE else shape[1] ** -0.5
        for matrix in stack:
            matrix.copy_(torch.randn(matrix.shape, device=self.device).mul_(deviation))
        return stack

    def dtype(self, name: str) -> torch.dtype | None:
        return self.outline.dtype(name)

    def tied(self, first: str, second: str) -> tuple[str, str]:
        return self.outline.tied(first, second)


def load(config: EngineConfig) -> Rank:
    ops = select_ops(config.dtype, config.device, threads=1)
    outline = config.published_layout()
    settings = config.settings
    topology = Topology.build(config.layout, 0)
    model = config.load(RandomWeights(outline, ops.device), ops, topology, lambda nbytes: None)
    pages = -(-(settings.max_total_tokens or 0) // settings.page_size)
    cache = KVCache(config.inventory(outline, ops).cache, pages, settings.page_size, ops)
    for paged in (cache[buffer] for buffer in cache.shard):  # zeros would flatter every kernel
        paged.values.copy_(torch.randn(paged.values.shape, device=ops.device))
        if paged.scales is not None:
            paged.scales.fill_(1)
    return Rank(config, topology, model, cache, LOOPBACK)


def run(rank: Rank, plan: StepPlan) -> list[SegmentOutput]:
    """From the plan to the tokens on the host, with nothing overlapped."""
    (report,) = rank.execute(plan)
    return report.outputs


def show_time(rank: Rank, step: SyntheticStep, plan: StepPlan, repeats: int) -> None:
    outputs = run(rank, plan)
    if sum(bool(output.tokens) for output in outputs) != step.decoding:
        sys.exit(f"{step} did not give each request a token")
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run(rank, plan)
        times.append(1e3 * (time.perf_counter() - started))
    print(f"\n{step}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")


def show_memory(rank: Rank, plan: StepPlan, rehearsed_bytes: int) -> None:
    """A graph's memory was set aside when it was captured, so it is in the total alone."""
    print(f"  activations in the rehearsal: {rehearsed_bytes / GIB:.2f} GiB")
    if rank.config.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(rank, plan)
        peak = torch.cuda.max_memory_allocated()
        reserved = torch.cuda.max_memory_reserved()
        print(f"  activations outside graphs: {(peak - before) / GIB:.2f} GiB")
        print(f"  peak in all: {peak / GIB:.2f} GiB allocated, {reserved / GIB:.2f} GiB reserved")


def show_costliest_kernels(rank: Rank, plan: StepPlan) -> None:
    on_gpu = rank.config.device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as profiler:
        run(rank, plan)
    costs = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event)
        for event in profiler.key_averages()
        if event.device_type.name == ("CUDA" if on_gpu else "CPU")
    ]
    if not costs:
        sys.exit("the profiler saw no kernel")
    total = sum(microseconds for microseconds, _ in costs)
    for microseconds, event in sorted(costs, key=lambda cost: -cost[0])[:_COSTLIEST]:
        share = microseconds / total
        print(f"  {share:4.0%} {microseconds:10,.0f} µs {event.count:5} × {event.key[:90]}")


def main(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    trial, arch = (REAL, Target.of(device).arch) if on_gpu else (TOY, 90)
    rehearsal = trial.rehearsal(arch)
    if on_gpu:
        compile_ahead(rehearsal.ready_variants | rehearsal.late_variants, arch)
    rank = load(replace(trial.config, device=device))
    print(f"{rehearsal.weight_bytes / GIB:.2f} GiB of weights; each request has three drafts")
    plans = {step: step.plans(rank.config, rank.cache) for step in trial.steps}
    for step, (set_up, plan) in plans.items():
        rank.execute(set_up)
        show_time(rank, step, plan, trial.repeats)
        show_memory(rank, plan, rehearsal.steps[step].peak_bytes)
    for step, (set_up, plan) in plans.items():  # last: the profiler slows all that follows it
        rank.execute(set_up)
        print(f"\nThe costliest kernels of {step}:")
        show_costliest_kernels(rank, plan)


if __name__ == "__main__":
    main(torch.device("cuda", 0) if sys.argv[1] == "cuda" else torch.device("cpu"))
