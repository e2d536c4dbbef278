"""Shares this machine's devices, memory and ports among the workers of `baton serve`."""

import ctypes
from collections import Counter

from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.network import LOOPBACK, free_port, join_address, local_host_towards, split_address
from baton_core.settings import Settings


def count_gpus(settings: Settings) -> int:
    """How many the workers may use. torch is slow to import, so first look for a driver."""
    if settings.device == "cpu":
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    if 0 < (gpus := torch.cuda.device_count()) <= settings.base_gpu_id:
        raise StartupError(f"--base-gpu-id {settings.base_gpu_id} is past the {gpus} GPU(s) here")
    return max(gpus - settings.base_gpu_id, 0)


def gpus_in_use(settings: Settings) -> int:
    return min(count_gpus(settings), sum(_local_ranks(settings)))


def describe(settings: Settings, gpus: int) -> list[str]:
    workers = [
        f"{n} {role} × {settings.layout(role).ranks}" for role, n in Counter(settings.roles).items()
    ]
    needed = sum(_local_ranks(settings)) * settings.nnodes
    lines = [f"the mesh needs {needed} device(s), one for each rank: {' + '.join(workers)}"]
    if settings.advertise_host:
        lines.append("--advertise-host has no effect: baton serve chooses its workers' addresses")
    if not gpus:
        lines.append("ranks run on the CPU, one process each")
    elif _share_one_gpu(settings, gpus):
        lines.append(
            "there is one GPU, so the workers share it and hand pages over through host memory; "
            "--prefill-workers 0 gives it all to one copy of the model"
        )
    return lines


def check_devices(settings: Settings, gpus: int) -> None:
    needed = sum(_local_ranks(settings))
    if (gpus or settings.device == "cuda") and needed > gpus and not _share_one_gpu(settings, gpus):
        alone = sum(_local_ranks(settings.changed(prefill_workers=0)))
        advice = "lower --tp-size, or use --device cpu"
        if alone < needed:
            advice = f"add --prefill-workers 0, which needs {alone}, or {advice}"
        raise StartupError(f"the mesh needs {needed} GPU(s) here, but there are {gpus}; {advice}")


def place(settings: Settings, gpus: int) -> list[tuple[Role, Settings]]:
    """Each worker's own settings. They listen on loopback, unless they span machines."""
    ranks = _local_ranks(settings)
    workers = []
    for index, role in enumerate(settings.roles):
        own = settings.changed(device="cuda" if gpus else "cpu", host=LOOPBACK, advertise_host=None)
        if settings.dist_init_addr:
            first_machine, port = split_address(settings.dist_init_addr)
            meeting_point = join_address(first_machine, port + index)
            own = own.changed(host=local_host_towards(first_machine), dist_init_addr=meeting_point)
        if settings.disaggregation_bootstrap_port and role == "decode":
            port = settings.disaggregation_bootstrap_port + index - settings.prefill_workers
            own = own.changed(disaggregation_bootstrap_port=port)
        if gpus and not _share_one_gpu(settings, gpus):
            own = own.changed(base_gpu_id=settings.base_gpu_id + sum(ranks[:index]))
        else:
            share = ranks[index] / sum(ranks)
            own = own.changed(mem_fraction_static=settings.mem_fraction_static * share)
        workers.append((role, own.changed(port=free_port(own.host))))
    return workers


def _local_ranks(settings: Settings) -> list[int]:
    return [settings.layout(role).ranks // settings.nnodes for role in settings.roles]


def _share_one_gpu(settings: Settings, gpus: int) -> bool:
    ranks = _local_ranks(settings)
    return gpus == 1 and len(ranks) > 1 and set(ranks) == {1}
