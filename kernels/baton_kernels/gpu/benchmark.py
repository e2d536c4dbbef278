"""Times every workload, beside the PyTorch reference and what the device itself can reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import torch
from triton.testing import do_bench

from baton_kernels.gpu.ops import TritonOps
from baton_kernels.reference import Ops
from baton_kernels.workloads import Sizes, workloads


@dataclass(frozen=True)
class Limits:
    """Measured, since a datasheet's rates assume clocks that a loaded GPU does not hold."""

    tflops: float  # of a large bf16 product in cuBLAS; the FP8 tensor cores are twice as fast
    gb_per_s: float  # of a large copy, counting reads and writes

    @classmethod
    def measure(cls, device: torch.device, side: int = 8192) -> "Limits":
        a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
        source, target = torch.zeros(2, 16 * side * side, dtype=torch.uint8, device=device)
        return cls(
            tflops=2 * side**3 / seconds_of(lambda: a @ b.T, device) / 1e12,
            gb_per_s=2 * source.nbytes / seconds_of(lambda: target.copy_(source), device) / 1e9,
        )


@dataclass(frozen=True)
class Timing:
    workload: str
    microseconds: float
    tflops: float
    gb_per_s: float
    pytorch_microseconds: float
    limit_microseconds: float  # of arithmetic or of memory traffic, whichever takes longer


def benchmark(ops: TritonOps, sizes: Sizes, limits: Limits) -> Iterator[Timing]:
    references = workloads(Ops(ops.dtype, ops.device), sizes)
    for work, reference in zip(workloads(ops, sizes), references, strict=True):
        seconds = seconds_of(work.run, ops.device)
        arithmetic = work.flops / (limits.tflops * 1e12 * (2 if work.fp8 else 1))
        yield Timing(
            workload=work.name,
            microseconds=1e6 * seconds,
            tflops=work.flops / seconds / 1e12,
            gb_per_s=work.moved / seconds / 1e9,
            pytorch_microseconds=1e6 * _seconds_of_one_call(reference.run, ops.device),
            limit_microseconds=1e6 * max(arithmetic, work.moved / (limits.gb_per_s * 1e9)),
        )


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    """The median time with a cold L2. Captured in a graph, as when serving, Python takes none."""
    if device.type != "cuda":
        return _seconds_of_one_call(run, device)
    run()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return float(do_bench(graph.replay, return_mode="median")) / 1e3


def _seconds_of_one_call(run: Callable[[], object], device: torch.device) -> float:
    """For what is too slow to repeat, as some references are at the real sizes."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = perf_counter()
    run()
    synchronize(device)
    return perf_counter() - start
