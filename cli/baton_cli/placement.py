"""Shares this node's devices, memory and ports among the workers of `baton serve`."""

import ctypes
from collections import Counter
from collections.abc import Mapping
from typing import Any

from baton_cli.nodes import assign_nodes, launchers_meet
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.network import LOOPBACK, free_port, join_address, local_host_towards, split_address
from baton_core.settings import Settings
from baton_core.shared_gpu import share_gpu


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


def colocated(settings: Settings, gpus: int) -> Settings | None:
    """The mesh without prefill workers, if none were asked for and only so is there room."""
    if not gpus or "prefill_workers" in settings.model_fields_set or len(set(settings.roles)) < 2:
        return None
    # Every node must come to the same answer, so none decides by its own share alone.
    if share_one_gpu(settings, gpus) or min(_ranks_of_each_node(settings, gpus)) <= gpus:
        return None
    alone = settings.changed(prefill_workers=0)
    try:
        fits = share_one_gpu(alone, gpus) or max(_ranks_of_each_node(alone, gpus)) <= gpus
    except StartupError:  # the layout's flags suit only separate workers
        return None
    return alone if fits else None


def describe_colocation(settings: Settings, gpus: int) -> str:
    needed = sum(worker.ranks for worker in assign_nodes(settings, gpus))
    present = gpus * settings.nnodes
    return (
        f"separate prefill and decode workers need {needed} GPUs and there are {present}, so "
        "prefill and decode are colocated, as with --prefill-workers 0"
    )


def gpus_in_use(settings: Settings) -> int:
    gpus = count_gpus(settings)
    return min(gpus, sum(_local_ranks(settings, gpus)))


def describe(settings: Settings, gpus: int) -> list[str]:
    assignments = assign_nodes(settings, gpus)
    kinds = Counter((worker.role, worker.ranks) for worker in assignments)
    workers = [f"{count} {role} × {ranks}" for (role, ranks), count in kinds.items()]
    needed = sum(worker.ranks for worker in assignments)
    lines = [f"the mesh needs {needed} device(s), one for each rank: {' + '.join(workers)}"]
    if settings.nnodes > 1:
        lines.append(f"this is node {settings.node_rank}: {'; '.join(map(str, assignments))}")
    if settings.advertise_host:
        lines.append("--advertise-host has no effect: baton serve chooses its workers' addresses")
    if not gpus:
        lines.append("ranks run on the CPU, one process each")
    elif share_one_gpu(settings, gpus):
        lines.append(
            "there is one GPU, so the workers share it and hand pages over through host memory; "
            "--prefill-workers 0 gives it all to one copy of the model"
        )
    return lines


def check_devices(settings: Settings, gpus: int) -> None:
    needed = sum(_local_ranks(settings, gpus))
    if (gpus or settings.device == "cuda") and needed > gpus and not share_one_gpu(settings, gpus):
        decode = [each.ranks for each in assign_nodes(settings, gpus) if each.role == "decode"]
        alone = -(-sum(decode) // settings.nnodes)
        advice = "lower --tp-size, add nodes with --nnodes, or use --device cpu"
        if 0 < alone < needed:
            advice = f"add --prefill-workers 0, which needs {alone}, or {advice}"
        raise StartupError(f"the mesh needs {needed} GPU(s) here, but there are {gpus}; {advice}")


def listen_addresses(settings: Settings, known: Mapping[int, str], gpus: int = 0) -> dict[int, str]:
    """For the workers that this node leads. One that had a port on this host keeps it."""
    host = _worker_host(settings)
    addresses = {}
    for index, worker in enumerate(assign_nodes(settings, gpus)):
        if worker.leader == settings.node_rank:
            is_kept = index in known and split_address(known[index])[0] == host
            addresses[index] = known[index] if is_kept else join_address(host, free_port(host))
    return addresses


def place(
    settings: Settings, gpus: int, addresses: Mapping[int, str] | None = None
) -> list[tuple[Role, Settings]]:
    """The settings of each worker that has ranks on this node.

    `addresses` are where the workers listen, by their place in `settings.roles`. Without them, the
    settings are good only for checking that the workers can run.
    """
    ranks = _local_ranks(settings, gpus)
    first_gpu = settings.base_gpu_id
    workers = []
    for index, worker in enumerate(assign_nodes(settings, gpus)):
        local_ranks = worker.ranks_on(settings.node_rank)
        if not local_ranks:
            continue
        own = settings.changed(
            device="cuda" if gpus else "cpu",
            nnodes=len(worker.nodes),
            node_rank=worker.nodes.index(settings.node_rank),
            **_network_settings(settings, gpus, index, addresses or {}),
        )
        if gpus and not share_one_gpu(settings, gpus):
            own = own.changed(base_gpu_id=first_gpu)
            first_gpu += local_ranks
        else:
            share = local_ranks / sum(ranks)
            own = own.changed(mem_fraction_static=settings.mem_fraction_static * share)
        workers.append((worker.role, own))
    return workers


def share_one_gpu(settings: Settings, gpus: int) -> bool:
    ranks = _local_ranks(settings, gpus)
    return gpus == 1 and len(ranks) > 1 and set(ranks) == {1}


def declare_sharing(settings: Settings, gpus: int) -> None:
    """Before any worker's memory is budgeted, in this process or in a child."""
    share_gpu(len(_local_ranks(settings, gpus)) if share_one_gpu(settings, gpus) else 1)


def _network_settings(
    settings: Settings, gpus: int, index: int, addresses: Mapping[int, str]
) -> dict[str, Any]:
    assignments = assign_nodes(settings, gpus)
    worker = assignments[index]
    changes: dict[str, Any] = {
        "host": _worker_host(settings),
        "port": 0,
        "advertise_host": None,
        "dist_init_addr": None,
    }
    if worker.leader == settings.node_rank and index in addresses:
        changes["port"] = split_address(addresses[index])[1]
    if len(worker.nodes) > 1:
        host, port = split_address(settings.dist_init_addr or "")
        if worker.leader > 0 and index in addresses:
            host = split_address(addresses[index])[0]
        first_port = port + 1 if launchers_meet(assignments) else port
        changes["dist_init_addr"] = join_address(host, first_port + index)
    if settings.disaggregation_bootstrap_port and worker.role == "decode":
        port = settings.disaggregation_bootstrap_port + index - settings.prefill_workers
        changes["disaggregation_bootstrap_port"] = port
    return changes


def _worker_host(settings: Settings) -> str:
    """Workers stay on loopback unless there are other nodes."""
    if settings.dist_init_addr is None:
        return LOOPBACK
    return local_host_towards(split_address(settings.dist_init_addr)[0])


def _ranks_of_each_node(settings: Settings, gpus: int) -> list[int]:
    workers = assign_nodes(settings, gpus)
    return [sum(worker.ranks_on(node) for worker in workers) for node in range(settings.nnodes)]


def _local_ranks(settings: Settings, gpus: int) -> list[int]:
    """Of each worker that has any on this node."""
    counts = (worker.ranks_on(settings.node_rank) for worker in assign_nodes(settings, gpus))
    return [count for count in counts if count]
