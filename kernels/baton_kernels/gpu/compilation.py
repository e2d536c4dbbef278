"""Compiles the kernels without a GPU, and reads what the assembler made of them.

`TritonOps` runs the workloads on meta tensors, and each launch goes through Triton's own argument
specialisation. So what is compiled here is what a GPU would be given.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import NamedTemporaryFile
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton_core.errors import StartupError
from baton_kernels.gpu.ops import TritonOps
from baton_kernels.gpu.target import Target
from baton_kernels.workloads import Sizes, workloads

PROCESSORS = {90: 132, 100: 148}  # H100 and H200; B200
SHARED_BYTES = {90: 227 * 1024, 100: 227 * 1024}  # the most that one block may have
_TENSOR_MEMORY_COLUMNS = 512
_MOST_THREADS = 8
_INSTRUCTIONS = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma.sync"}


@dataclass(frozen=True)
class Compiled:
    kernel: str
    workload: str  # the first to launch this variant of the kernel
    arch: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    mma: str | None

    @property
    def faults(self) -> list[str]:
        limits = {
            "bytes of spills": (self.spill_bytes, 0),
            "bytes of shared memory": (self.shared_bytes, SHARED_BYTES[self.arch]),
            "columns of tensor memory": (self.tensor_memory_columns, _TENSOR_MEMORY_COLUMNS),
        }
        name = f"{self.kernel} ({self.workload}) on sm_{self.arch}"
        return [
            f"{name} has {used} {what}; the limit is {most}"
            for what, (used, most) in limits.items()
            if used > most
        ]


@dataclass(frozen=True)
class _Compiler(Target):
    """Compiles each launch in place of running it."""

    binaries: list[Any] = field(default_factory=list)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.binaries.append(kernel.warmup(*args, grid=grid, **constants))


@dataclass(frozen=True)
class _AbsentDriver:
    """All that Triton asks of a driver before it loads a binary."""

    arch: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"absent sm_{self.arch}"  # keys Triton's caches, apart from any real device's

    def get_current_stream(self, device: str) -> None:
        return None


def compile_kernels(arch: int, sizes: Sizes, dtype: torch.dtype = torch.bfloat16) -> list[Compiled]:
    """Each distinct binary that the workloads launch."""
    if triton.knobs.runtime.interpret:
        raise StartupError("kernels cannot be compiled while TRITON_INTERPRET is set")
    compiler, launches = _Compiler(arch, PROCESSORS[arch]), []
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    with _driver(_AbsentDriver(arch)), threads, triton.AsyncCompileMode(threads):
        for workload in workloads(TritonOps(dtype, "meta", compiler), sizes):
            workload.run()
            launches += [(binary, workload.name) for binary in compiler.binaries]
            compiler.binaries.clear()
    distinct: dict[str, tuple[Any, str]] = {}
    for binary, name in launches:
        distinct.setdefault(binary.hash, (binary, name))
    return [_inspect(binary, name, arch) for binary, name in distinct.values()]


@contextmanager
def _driver(driver: _AbsentDriver) -> Iterator[None]:
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(None)  # `reset_active` would look for a GPU at once


def _inspect(binary: Any, workload: str, arch: int) -> Compiled:
    ptx = binary.asm["ptx"]
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Compiled(
        kernel=binary.name.removesuffix("_kernel"),
        workload=workload,
        arch=arch,
        registers=int(usage["REG"]),
        spill_bytes=int(usage["STACK"]) + int(usage["LOCAL"]),  # all of a thread's local memory
        shared_bytes=binary.metadata.shared,
        tensor_memory_columns=binary.metadata.tmem_size or 0,
        mma=next((name for opcode, name in _INSTRUCTIONS.items() if opcode in ptx), None),
    )
