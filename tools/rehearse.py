"""Rehearse the documented deployments of DeepSeek-V3.2 at full size, as on H200s, without a GPU.

    python -m tools.rehearse [WORKER ...]

Exits with 1 if the ranks would disagree on a collective, or a tensor is not on its rank's device.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from baton_core.layout import Role
from baton_core.settings import Settings
from baton_engine.config.engine_config import EngineConfig
from baton_engine.config.memory import GIB
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.trace import RehearsalError, Trace
from baton_engine.rehearsal.worker import Rehearsal, rehearse
from tools.random_checkpoint import PUBLISHED, write_config

H200_BYTES = 143_771 * 2**20

DP: dict[str, Any] = {
    "tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "speculative_algorithm": "EAGLE",
}  # fmt: skip
CP: dict[str, Any] = {
    "tp_size": 8, "attn_cp_size": 8, "page_size": 64, "context_length": 65536,
    "chunked_prefill_size": 65536, "mem_fraction_static": 0.8, "speculative_algorithm": "EAGLE",
    "kv_cache_dtype": "fp8_e4m3",
}  # fmt: skip
DP16 = DP | {"tp_size": 16, "dp_size": 16, "nnodes": 2, "dist_init_addr": "node0:5000"}

# Which variants a prompt needs depends on its length, so these go from one token to a whole chunk.
_ASSORTED_PROMPTS = [
    *(
        SyntheticStep(prompts=1, prompt_tokens=n)
        for n in (3, 10, 40, 100, 300, 600, 1000, 1500, 2048)
    ),
    *(SyntheticStep(prompts=1, prompt_tokens=n, context=4096) for n in (1, 17, 70, 200, 700, 2048)),
]
_SHALLOW = PUBLISHED | {"num_hidden_layers": PUBLISHED["first_k_dense_replace"] + 1}
_EXTRA_LAYERS: int = PUBLISHED["num_hidden_layers"] - _SHALLOW["num_hidden_layers"]


@dataclass(frozen=True)
class Worker:
    title: str
    role: Role
    flags: dict[str, Any]
    steps: Sequence[SyntheticStep]


_DECODES = [SyntheticStep(decoding=requests, context=4096) for requests in (1, 64, 256)]
_PROMPT_8K = SyntheticStep(prompts=1, prompt_tokens=8192)
_PROMPT_64K = SyntheticStep(prompts=1, prompt_tokens=65535)

WORKERS = {
    "dp-prefill": Worker(
        "The DP deployment's prefill worker",
        "prefill",
        DP,
        [SyntheticStep(prompts=8, prompt_tokens=2048)],
    ),
    "dp-decode": Worker(
        "The DP deployment's decode worker",
        "decode",
        DP,
        [*_DECODES, SyntheticStep(decoding=248, prompts=1, prompt_tokens=100, context=4096)],
    ),
    "dp16": Worker(
        "A DP16 decode worker on two nodes",
        "decode",
        DP16,
        [_DECODES[-1], SyntheticStep(prompts=16, prompt_tokens=2048)],
    ),
    "cp-prefill": Worker(
        "The CP deployment's prefill worker", "prefill", CP, [_PROMPT_8K, _PROMPT_64K]
    ),
    "cp-decode": Worker(
        "The CP deployment's decode worker, which is TP8", "decode", CP, [*_DECODES, _PROMPT_8K]
    ),
    "takeover": Worker(
        "A DP8 decode worker with the CP flags, ending eight prompts of 65,535 tokens",
        "decode",
        CP | DP | {"disable_cuda_graph": True},
        [SyntheticStep(prompts=8, prompt_tokens=8192, context=65535 - 8192)],
    ),
}


@dataclass(frozen=True)
class StepCost:
    """Each is the highest among the ranks."""

    in_graph: bool
    peak_bytes: int
    worst_peak_bytes: int  # if every token chose the experts of one rank
    launches: int
    collectives: int
    collective_bytes: int
    layer_collectives: float  # in one MoE layer
    layer_bytes: float
    crossings: float  # how often a token goes to another node in an MoE layer


@dataclass(frozen=True)
class WorkerCost:
    weight_bytes: int
    cache_tokens: int
    free_bytes: int
    chunk_size: int
    budgeted_bytes: int  # for activations
    ready_variants: int
    late_variants: int
    steps: dict[SyntheticStep, StepCost]


def gpu_config(config: dict[str, Any], role: Role, flags: dict[str, Any]) -> EngineConfig:
    """It names a CUDA device, and does not touch one."""
    with TemporaryDirectory() as folder:
        write_config(Path(folder), config)
        settings = Settings.load(model_path=folder, **flags)
        return EngineConfig.read(Path(folder), settings, role, torch.device("cuda"))


def costs_of(worker: Worker, *, every_rank: bool = True) -> WorkerCost:
    """A shallow model has every kind of layer, so it needs the same variants at far less cost.

    It captures every graph, and the full model only those that its steps replay. All that the full
    model has beyond it is MoE layers, which gives the cost of one.
    """
    shallow_config = gpu_config(_SHALLOW, worker.role, worker.flags)
    shallow_steps = [*worker.steps, *_ASSORTED_PROMPTS]
    shallow = rehearse(shallow_config, shallow_steps, H200_BYTES, every_rank=every_rank)
    skewed_config = _with_graphs_for(worker.steps, shallow_config)
    (skewed,) = rehearse(skewed_config, worker.steps, H200_BYTES, routing="worst", every_rank=False)
    full_config = _with_graphs_for(worker.steps, gpu_config(PUBLISHED, worker.role, worker.flags))
    full = rehearse(full_config, worker.steps, H200_BYTES, every_rank=every_rank)
    other_graphs_bytes = shallow[0].runner_bytes - full[0].runner_bytes
    return WorkerCost(
        weight_bytes=max(rank.weight_bytes for rank in full),
        cache_tokens=min(rank.cache_tokens for rank in full),
        free_bytes=min(rank.free_bytes for rank in full) - other_graphs_bytes,
        chunk_size=full[0].chunk_size,
        budgeted_bytes=full[0].overhead.activations,
        ready_variants=max(len(rank.ready_variants) for rank in shallow),
        late_variants=max(len(rank.late_variants) for rank in shallow),
        steps={step: _step_cost(step, full_config, full, shallow, skewed) for step in worker.steps},
    )


def _with_graphs_for(steps: Sequence[SyntheticStep], config: EngineConfig) -> EngineConfig:
    """And with nothing else at start-up."""
    needed = set()
    for step in steps:
        batch = -(-step.decoding // config.layout.dp_size)
        fitting = [size for size in config.graph_batch_sizes if size >= batch]
        if fitting and step.decoding:
            needed.add(fitting[0])
    return replace(config, graph_batch_sizes=tuple(sorted(needed)), warms_up=False)


def _step_cost(
    step: SyntheticStep,
    config: EngineConfig,
    full: list[Rehearsal],
    shallow: list[Rehearsal],
    skewed: Rehearsal,
) -> StepCost:
    def highest(figure: Callable[[Trace], int], ranks: list[Rehearsal] = full) -> int:
        return max(figure(rank.steps[step]) for rank in ranks)

    def in_a_layer(figure: Callable[[Trace], int]) -> float:
        return (highest(figure) - highest(figure, shallow)) / _EXTRA_LAYERS

    def rows_to_other_nodes(trace: Trace) -> int:
        node_size = config.layout.ranks // config.settings.nnodes
        dispatches = (each for each in trace.collectives if each.dtype == torch.int32)
        return sum(each.rows_leaving_node(node_size) for each in dispatches)

    tokens = sum(len(segment.tokens) for segment in step.plan(config).replicas[0].segments)
    return StepCost(
        in_graph=all(rank.steps[step].graphs for rank in full),
        peak_bytes=highest(lambda trace: trace.peak_bytes),
        worst_peak_bytes=skewed.steps[step].peak_bytes,
        launches=highest(lambda trace: trace.launches),
        collectives=highest(lambda trace: len(trace.collectives)),
        collective_bytes=highest(lambda trace: trace.collective_bytes),
        layer_collectives=in_a_layer(lambda trace: len(trace.collectives)),
        layer_bytes=in_a_layer(lambda trace: trace.collective_bytes),
        crossings=in_a_layer(rows_to_other_nodes) / tokens,
    )


def show(worker: Worker, cost: WorkerCost) -> None:
    figures = [
        *("graph", "peak GiB", "at worst", "fits", "launches", "collectives", "MB"),
        *("in an MoE layer", "node crossings"),
    ]
    table = Table("step", *(Column(name, justify="right") for name in figures), box=None)
    for step, each in cost.steps.items():
        table.add_row(
            str(step),
            "yes" if each.in_graph else "no",
            f"{each.peak_bytes / GIB:.2f}",
            f"{each.worst_peak_bytes / GIB:.2f}",
            "yes" if each.worst_peak_bytes <= cost.free_bytes else "NO",
            f"{each.launches:,}",
            f"{each.collectives:,}",
            f"{each.collective_bytes / 1e6:,.0f}",
            f"{each.layer_collectives:g}, of {each.layer_bytes / 1e6:,.1f} MB",
            f"{each.crossings:.2f}",
        )
    console = Console(width=150, highlight=False)
    console.print(worker.title, style="bold")
    console.print(
        f"A rank has {cost.weight_bytes / GIB:.1f} GiB of weights, a cache of "
        f"{cost.cache_tokens:,} tokens, and {cost.free_bytes / GIB:.1f} GiB free.\n"
        f"It sets {cost.budgeted_bytes / GIB:.1f} GiB aside for the activations of chunks of "
        f"{cost.chunk_size:,} tokens.\n"
        f"It has compiled {cost.ready_variants} kernel variants when it is ready, and needs "
        f"{cost.late_variants} more afterwards."
    )
    console.print(table, "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workers", nargs="*", metavar="WORKER", help=", ".join(WORKERS))
    parser.add_argument("--first-rank", action="store_true", help="quicker, but shows no hang")
    options = parser.parse_args()
    names = options.workers or list(WORKERS)
    if unknown := set(names) - WORKERS.keys():
        parser.error(f"no such worker: {', '.join(sorted(unknown))}")
    for name in names:
        try:
            show(WORKERS[name], costs_of(WORKERS[name], every_rank=not options.first_rank))
        except RehearsalError as error:
            parser.exit(1, f"{name}: {error}\n")


if __name__ == "__main__":
    main()
