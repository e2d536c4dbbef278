"""`baton kernels`: what the compiler makes of the GPU kernels, and how fast they run."""

import json
import os
from concurrent.futures import Future
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.table import Column, Table

from baton_core.errors import StartupError

if TYPE_CHECKING:
    from baton_kernels.gpu.benchmark import Limits, Timing
    from baton_kernels.gpu.compilation import Binary


def kernels(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    bench: Annotated[bool, typer.Option("--bench", help="Time the kernels on a GPU.")] = False,
    arch: Annotated[
        Literal["sm_90", "sm_100"] | None, typer.Option(help="Compile for this one alone.")
    ] = None,
) -> None:
    """Compile every Triton kernel at V3.2's widths for sm_90 and sm_100. Needs no GPU."""
    if find_spec("triton") is None:
        raise StartupError("baton kernels needs Triton, which is missing: pip install triton")
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import, and would time nothing
    if bench:
        _bench(as_json)
    else:
        _compile(as_json, arch)


def _compile(as_json: bool, arch: str | None) -> None:
    import triton

    with Console(stderr=True).status("Compiling"):
        binaries = _binaries(arch)
    rows = [
        {
            "kernel": name,
            "arch": f"sm_{binary.arch}",
            "registers": binary.registers,
            "spill_bytes": binary.spill_bytes,
            "shared_bytes": binary.shared_bytes,
            "mma": binary.mma,
        }
        for name, binary in binaries
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        table = _table("kernel", "arch", "registers", "spill bytes", "shared bytes", "mma")
        for row in rows:
            table.add_row(*("-" if value is None else str(value) for value in row.values()))
        Console().print(table)
    judge(binaries, triton.__version__)


def _binaries(only_arch: str | None) -> list[tuple[str, "Binary"]]:
    """Each is named for its kernel, and for the first workload that launches it."""
    from baton_kernels.gpu.compilation import CompilationError, Compiler, workload_launches
    from baton_kernels.gpu.target import PROCESSORS, Target
    from baton_kernels.workloads import Sizes

    first_users: dict[Future[Binary], str] = {}
    with Compiler() as compiler:
        for arch, processors in PROCESSORS.items():
            if only_arch not in (None, f"sm_{arch}"):
                continue
            for workload, variants in workload_launches(Target(arch, processors), Sizes()).items():
                for future in compiler.submit(variants, arch):
                    first_users.setdefault(future, workload)
        try:
            binaries = [(workload, future.result()) for future, workload in first_users.items()]
        except CompilationError as error:
            raise StartupError(str(error)) from None
    return [(f"{binary.kernel} ({workload})", binary) for workload, binary in binaries]


def judge(binaries: list[tuple[str, "Binary"]], triton_version: str) -> None:
    """Exit with 1 if one cannot run. Only the reference Triton is held to spilling nothing."""
    from baton_kernels.stacks import REFERENCE_TRITON

    faults = []
    spills = []
    for name, binary in binaries:
        subject = f"{name} on sm_{binary.arch}"
        faults += [f"{subject} {excess}" for excess in binary.excesses]
        if binary.spill_bytes:
            spills.append(f"{subject} has {binary.spill_bytes} bytes of spills")
    if triton_version == REFERENCE_TRITON:
        faults += spills
    else:
        for spill in spills:
            typer.echo(f"warning: under Triton {triton_version}, {spill}", err=True)
    if faults:
        typer.echo("\n".join(faults), err=True)
        raise typer.Exit(1)


def _bench(as_json: bool) -> None:
    import torch

    if not torch.cuda.is_available():
        raise StartupError("--bench needs a CUDA GPU, and torch sees none")

    from baton_kernels.gpu import TritonOps
    from baton_kernels.gpu.benchmark import Limits, benchmark
    from baton_kernels.workloads import Sizes

    ops = TritonOps(torch.bfloat16, "cuda")
    with Console(stderr=True).status("Timing"):
        limits = Limits.measure(ops.device)
        timings = list(benchmark(ops, Sizes(), limits))
    print_timings(torch.cuda.get_device_name(), limits, timings, as_json=as_json)


def print_timings(device: str, limits: "Limits", timings: list["Timing"], *, as_json: bool) -> None:
    if as_json:
        rows = [asdict(timing) for timing in timings]
        print(json.dumps({"device": device, "limits": asdict(limits), "timings": rows}, indent=2))
        return
    table = _table("workload", "µs", "TFLOPS", "GB/s", "of limit", "PyTorch µs")
    table.title = f"{device}: cuBLAS {limits.tflops:,.0f} TFLOPS, copy {limits.gb_per_s:,.0f} GB/s"
    for timing in timings:
        table.add_row(
            timing.workload,
            f"{timing.microseconds:,.1f}",
            f"{timing.tflops:,.1f}" if timing.tflops else "-",
            f"{timing.gb_per_s:,.0f}",
            f"{timing.limit_microseconds / timing.microseconds:.0%}",
            f"{timing.pytorch_microseconds:,.1f}",
        )
    Console().print(table)


def _table(name: str, *figures: str) -> Table:
    return Table(name, *(Column(figure, justify="right") for figure in figures), box=None)
