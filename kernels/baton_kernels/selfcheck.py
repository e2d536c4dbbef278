"""Runs a back end beside the references, to catch a kernel that a compiler or a driver broke."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton_kernels import CacheWrite, Compression, Ops, Quantised, unquantised
from baton_kernels.workloads import Sizes, Workload, workloads

# A GPU rounds activations to FP8, which moves a product by a few hundredths. A fault moves it by 1.
TOLERANCE = 0.1

# The real widths of a head, with fewer of everything, so that the references take seconds.
_SIZES = replace(
    Sizes(),
    hidden=512,
    heads=16,
    ranks=2,
    index_topk=64,
    experts=32,
    expert_width=256,
    vocab=5000,
    context=256,
    prefill_tokens=70,
    short_prompt=128,
    decode_sequences=3,
)


def disagreements(ops: Ops) -> Iterator[tuple[str, float]]:
    """Each workload, and how far its result is from the reference's, as a share of its size."""
    back_ends = workloads(ops, _SIZES), workloads(Ops(ops.dtype, ops.device), _SIZES)
    while True:
        pair = []
        for back_end in back_ends:
            torch.manual_seed(0)  # both draw the same operands
            pair.append(next(back_end, None))
        ours, reference = pair
        if ours is None or reference is None:
            return
        yield ours.name, distance(results_of(ours), results_of(reference))


def distance(results: list[Tensor], expected: list[Tensor]) -> float:
    return float(torch.stack(list(map(_distance, results, expected))).max())


def results_of(workload: Workload) -> list[Tensor]:
    assert isinstance(workload.run, partial)
    result = workload.run()
    return _tensors(workload.run.args if result is None else result)  # None: it works in place


def _tensors(value: object) -> list[Tensor]:
    match value:
        case Tensor() | Quantised():
            return [unquantised(value)]
        case CacheWrite():
            return [value.cache.values]
        case Compression():
            return [cache.values for cache in value.caches]
        case list() | tuple():
            return [tensor for each in value for tensor in _tensors(each)]
    return []


def _distance(ours: Tensor, reference: Tensor) -> Tensor:
    if ours.dtype == torch.int32 and ours.ndim == 2:  # rows of chosen indices
        return 1 - (ours[:, :, None] == reference[:, None]).any(-1).float().mean()
    ours = ours.float()
    reference = reference.float()
    return (ours - reference).square().sum().div(reference.square().sum()).sqrt()
