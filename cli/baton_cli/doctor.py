"""`baton doctor`: finds in seconds what would otherwise show after the weights have loaded."""

import asyncio
import platform
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import typer

from baton_cli.brokers import find_broker
from baton_cli.flags import CommandLine
from baton_cli.nodes import only_worker
from baton_cli.placement import (
    check_devices,
    colocated,
    count_gpus,
    declare_sharing,
    describe,
    describe_colocation,
    gpus_in_use,
    place,
)
from baton_core import __version__
from baton_core.errors import StartupError
from baton_core.settings import Settings

if TYPE_CHECKING:
    from baton_kernels import Ops


class Caution(Exception):
    """A finding that need not stop Baton from working."""


def doctor(line: CommandLine) -> None:
    """Check versions, devices, kernels, NATS, Redis and a hand-off; and the model, if given."""
    settings = only_worker(line.settings, line.role)
    notices = list(line.notices)
    with suppress(Exception):  # the check of the devices tells what is wrong
        gpus = count_gpus(settings)
        if alone := colocated(settings, gpus):
            notices.append(describe_colocation(settings, gpus))
            settings = alone
    for notice in notices:
        print(f"baton: {notice}", file=sys.stderr)
    failures = 0
    for name, (check, advice) in _CHECKS.items():
        try:
            print(f"ok    {name:<9} {check(settings)}", flush=True)
        except Caution as caution:
            print(f"warn  {name:<9} {caution}", flush=True)
        except Exception as error:  # a broken installation can raise anything
            failures += 1
            cause = textwrap.shorten(str(error) or type(error).__name__, 400)
            print(f"FAIL  {name:<9} {cause}\n{'':<16}→ {advice}", flush=True)
    raise typer.Exit(1 if failures else 0)


def _versions(settings: Settings) -> str:
    import torch

    from baton_kernels.stacks import CHECKED, release

    found = {"Baton": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    if count_gpus(settings):
        if find_spec("triton") is None:
            raise StartupError("there are GPUs, but Triton is not installed")
        import triton

        found["Triton"] = triton.__version__
        found["CUDA"] = str(torch.version.cuda)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    summary = ", ".join(f"{name} {version}" for name, version in found.items())
    unchecked = [
        f"{name} {releases[0]} to {releases[-1]}"
        for name, releases in CHECKED.items()
        if name in found and release(found[name]) not in releases
    ]
    if unchecked:
        raise Caution(f"{summary}; Baton has been checked only with {' and '.join(unchecked)}")
    return summary


def _devices(settings: Settings) -> str:
    import torch

    gpus = count_gpus(settings)
    check_devices(settings, gpus)
    lines = describe(settings, gpus)
    for index in range(settings.base_gpu_id, settings.base_gpu_id + gpus_in_use(settings)):
        free, total = torch.cuda.mem_get_info(index)
        lines.append(
            f"GPU {index}: {torch.cuda.get_device_name(index)}, {free / 2**30:.0f} GiB free"
        )
        if free < total * settings.mem_fraction_static:
            raise StartupError(f"{lines[-1]}, which is less than --mem-fraction-static asks for")
    return "; ".join(lines)


def _model(settings: Settings) -> str:
    if not settings.model_path:
        return "not checked, since none was given"
    from baton_engine.ranks.loading import preflight
    from baton_gateway.service import check

    gpus = count_gpus(settings)
    declare_sharing(settings, gpus)
    for role, own in place(settings, gpus):
        preflight(own, role)
    check(settings)
    return f"{settings.model_name} can be served with these flags, and fits"


def _kernels(settings: Settings) -> str:
    from baton_engine.distributed.devices import using
    from baton_kernels import Ops
    from baton_kernels.selfcheck import TOLERANCE, disagreements

    ops = _ops(settings)[0]
    if type(ops) is Ops:
        raise StartupError("the C++ kernels were not built, so serving will be slow")
    with using(ops.device):
        found = list(disagreements(ops))
    if wrong := [name for name, distance in found if not distance < TOLERANCE]:
        raise StartupError(f"the {ops.name} ops disagree with PyTorch on: {'; '.join(wrong)}")
    return f"{ops.name} agrees with PyTorch on {len(found)} workloads"


def _nats(settings: Settings) -> str:
    from baton_core.access import Trust
    from baton_gateway.routing.discovery import discover

    async def listen() -> str:
        await (discovery := discover(settings, Trust.of(settings))).start()
        await asyncio.sleep(1.2)  # a heartbeat
        await discovery.close()
        return f"reachable, with {len(discovery.workers)} worker(s) announcing themselves"

    return asyncio.run(listen()) if settings.nats_url else _own("nats")


def _redis(settings: Settings) -> str:
    from baton_gateway.store.records import RedisStore

    async def write(store: RedisStore) -> str:
        await store.start()
        await store.put("doctor", "trial", {}, lifetime=1)
        await store.close()
        return "reachable and writable"

    return asyncio.run(write(RedisStore(settings))) if settings.redis_url else _own("redis")


def _own(scheme: str) -> str:
    if path := find_broker(scheme):
        return f"no --{scheme}-url, so baton serve will start {path}"
    return f"no --{scheme}-url and no {scheme}-server, so baton serve will run embedded"


def _transfer(settings: Settings) -> str:
    from baton_engine.handoff.trial import trial_transfer

    source, target = _ops(settings)
    rate = trial_transfer(source, target, settings.peer_host)
    way = "gloo" if source.device == target.device else "NCCL"
    return f"{source.device} to {target.device} by {way}: {rate / 1e9:.1f} GB/s"


def _ops(settings: Settings) -> list["Ops"]:
    """For the first device and the last."""
    from baton_engine.config.engine_config import dtype_of
    from baton_engine.distributed.devices import select_device
    from baton_kernels.backends import select_ops

    devices = max(gpus_in_use(settings), 1)
    dtype = dtype_of(settings)
    return [select_ops(dtype, select_device(settings, devices, i), 1) for i in (0, devices - 1)]


_CHECKS: dict[str, tuple[Callable[[Settings], str], str]] = {
    "versions": (_versions, "Install Baton again in a new environment."),
    "devices": (
        _devices,
        "Look at nvidia-smi and CUDA_VISIBLE_DEVICES, and at torch's CUDA build.",
    ),
    "model": (_model, "baton plan shows what each layout needs."),
    "kernels": (
        _kernels,
        "Install a C++ compiler and then Baton again. If a kernel is wrong, report it; on a CPU, "
        "BATON_CPU_ISA=avx2 or portable avoids it meanwhile.",
    ),
    "NATS": (_nats, "Start the server or correct --nats-url. baton serve runs without the flag."),
    "Redis": (
        _redis,
        "Start the server or correct --redis-url. baton serve runs without the flag.",
    ),
    "hand-off": (
        _transfer,
        "Check that --advertise-host is an address of this machine. On GPUs, run again with "
        "NCCL_DEBUG=INFO; in a container, give /dev/shm at least 1 GiB.",
    ),
}
