"""`baton kernels --bench`, which here also runs under the interpreter, at toy sizes."""

import sys
from itertools import chain

import torch

from baton_cli.kernels import print_timings
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.benchmark import Limits, benchmark
from baton_kernels.gpu.compilation import compile_ahead, workload_launches
from baton_kernels.workloads import TOY, Sizes


def main(device: torch.device) -> None:
    ops = TritonOps(torch.bfloat16, device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name()
        sizes = Sizes()
        limits = Limits.measure(device)
        compile_ahead(chain(*workload_launches(ops.target, sizes).values()), ops.target.arch)
    else:
        name = "The interpreter"
        sizes = TOY
        limits = Limits.measure(device, side=32)
    print_timings(name, limits, list(benchmark(ops, sizes, limits)), as_json=False)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
