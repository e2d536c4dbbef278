"""Compiles kernel variants without a GPU, and reads what the assembler made of them.

The binaries also go to Triton's cache on disk, where a later launch on a GPU finds them.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context
from tempfile import NamedTemporaryFile
from typing import Any, Self

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton_kernels.gpu.ops import TritonOps
from baton_kernels.gpu.target import Target
from baton_kernels.gpu.variants import RecordingTarget, Variant
from baton_kernels.workloads import Sizes, workloads

SHARED_BYTES = {90: 227 * 1024, 100: 227 * 1024}  # the most that one block may have
_TENSOR_MEMORY_COLUMNS = 512
_MOST_PROCESSES = 16
_INSTRUCTIONS = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma.sync"}


class CompilationError(Exception):
    pass


@dataclass(frozen=True)
class Binary:
    kernel: str
    arch: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    mma: str | None

    @property
    def excesses(self) -> list[str]:
        """Why it could not be launched. One that only spills can be, but is slow."""
        limits = {
            "bytes of shared memory": (self.shared_bytes, SHARED_BYTES[self.arch]),
            "columns of tensor memory": (self.tensor_memory_columns, _TENSOR_MEMORY_COLUMNS),
        }
        return [
            f"has {used} {what}; the limit is {most}"
            for what, (used, most) in limits.items()
            if used > most
        ]


class Compiler:
    """A pool of processes, since this one may have the interpreter on, which compiles nothing."""

    def __init__(self, processes: int | None = None) -> None:
        processes = processes or min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._pool = ProcessPoolExecutor(processes, get_context("spawn"))
        self._binaries: dict[tuple[Variant, int], Future[Binary]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def submit(self, variants: Iterable[Variant], arch: int) -> list[Future[Binary]]:
        """A future for each variant. It raises `CompilationError` if Triton refuses that one."""
        keys = [(variant, arch) for variant in variants]
        with _interpreter_off():  # the pool starts its processes as work arrives
            for key in keys:
                if key not in self._binaries:
                    self._binaries[key] = self._pool.submit(_compile, *key)
        return [self._binaries[key] for key in keys]


def compile_ahead(variants: Iterable[Variant], arch: int) -> None:
    """Side by side, which is much quicker than one by one as they are first launched."""
    with Compiler() as compiler:
        for future in compiler.submit(variants, arch):
            future.result()


def workload_launches(target: Target, sizes: Sizes) -> dict[str, list[Variant]]:
    """What each workload would launch on the target, in bf16."""
    recorder = RecordingTarget(target.arch, target.processors, target.trial_tiles)
    launches = {}
    for workload in workloads(TritonOps(torch.bfloat16, "meta", recorder), sizes):
        workload.run()
        launches[workload.name] = recorder.launches.copy()
        recorder.launches.clear()
    return launches


@contextmanager
def _interpreter_off() -> Iterator[None]:
    setting = os.environ.pop("TRITON_INTERPRET", None)
    try:
        yield
    finally:
        if setting is not None:
            os.environ["TRITON_INTERPRET"] = setting


@dataclass(frozen=True)
class _AbsentDriver:
    """All that Triton asks of a driver before it loads a binary."""

    arch: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"absent sm_{self.arch}"  # keys Triton's caches in memory

    def get_current_stream(self, device: str) -> None:
        return None


def _compile(variant: Variant, arch: int) -> Binary:
    triton.runtime.driver.set_active(_AbsentDriver(arch))
    kernel = getattr(import_module(variant.module), variant.kernel)
    try:
        compiled = kernel.warmup(*variant.args, grid=(1,), **variant.constants)
    except Exception as error:  # Triton's own errors do not survive the way back to the caller
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CompilationError(f"{variant} does not compile for sm_{arch}: {cause}") from None
    return _inspect(compiled, arch)


def _inspect(compiled: Any, arch: int) -> Binary:
    ptx = compiled.asm["ptx"]
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Binary(
        kernel=compiled.name.removesuffix("_kernel"),
        arch=arch,
        registers=int(usage["REG"]),
        spill_bytes=int(usage["STACK"]) + int(usage["LOCAL"]),  # all of a thread's local memory
        shared_bytes=compiled.metadata.shared,
        tensor_memory_columns=compiled.metadata.tmem_size or 0,
        mma=next((name for opcode, name in _INSTRUCTIONS.items() if opcode in ptx), None),
    )
