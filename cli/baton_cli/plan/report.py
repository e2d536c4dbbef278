"""A plan as text."""

from baton_cli.placement import share_one_gpu
from baton_cli.plan.advice import WORKER_SIZES
from baton_cli.plan.planner import Alternative, Hardware, WorkerPlan, Workload
from baton_cli.plan.units import GIB
from baton_core.settings import Settings


def describe(
    plans: list[WorkerPlan], settings: Settings, hardware: Hardware, workload: Workload
) -> str:
    sections = [_summary(plans, settings, hardware)]
    sections += [_worker(worker, settings, hardware, workload) for worker in plans]
    if failing := [worker for worker in plans if worker.problem]:
        sections.append(_layouts_that_fit(failing[0].alternatives))
    elif plans[-1].role == "decode" and plans[-1].cp_size > 1:
        sections.append(_cost_of_decoding_under_cp(plans[-1]))
    if plans[-1].colocated:
        sections.append(_colocated(plans[-1].colocated, hardware, workload))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _worker(
    worker: WorkerPlan, settings: Settings, hardware: Hardware, workload: Workload
) -> list[str]:
    rows = _memory_rows(worker) | _capacity_rows(worker, settings, workload)
    if settings.prefill_workers and worker.role == "decode":
        rows |= _handoff_rows(worker, hardware, workload)
    rows |= _tier_rows(worker, settings)
    if worker.problem:
        rows["does not fit"] = worker.problem
    title = f"{worker.role}: {_layout(worker)}"
    return [title, *(f"  {name:<17} {value}" for name, value in rows.items())]


def _colocated(worker: WorkerPlan, hardware: Hardware, workload: Workload) -> list[str]:
    gpus = hardware.gpus_per_node
    in_each_replica = " in each replica" if worker.dp_size > 1 else ""
    outcome = (
        f"It holds {worker.tokens:,} tokens{in_each_replica}, and runs "
        f"{worker.concurrent_requests:,} requests of {workload.request_tokens:,} tokens at once."
    )
    return [
        f"On one node of {gpus} × {hardware.device}, baton serve runs prefill and decode "
        f"colocated: {_layout(worker)}.",
        f"That does not fit: {worker.problem}" if worker.problem else outcome,
        "For that plan in full, add --prefill-workers 0.",
    ]


def _summary(plans: list[WorkerPlan], settings: Settings, hardware: Hardware) -> list[str]:
    is_shared = share_one_gpu(settings, hardware.gpus_per_node)
    devices = 1 if is_shared else sum(worker.workers * worker.ranks for worker in plans)
    memory = f"{hardware.device_bytes / GIB:.1f} GiB each"
    lines = [f"{settings.model_name} on {devices} × {hardware.device} ({memory})"]
    if is_shared:
        lines.append("The workers share the GPU.")
    elif len(plans) > 1:
        lines.append(f"With --prefill-workers 0 it needs {plans[-1].workers * plans[-1].ranks}.")
    return lines


def _layout(worker: WorkerPlan) -> str:
    layout = f"{worker.ranks} rank(s), DP {worker.dp_size}, CP {worker.cp_size}"
    if worker.nodes > 1:
        layout += f", over {worker.nodes} nodes"
    return f"{layout}, in each of {worker.workers} workers" if worker.workers > 1 else layout


def _memory_rows(worker: WorkerPlan) -> dict[str, str]:
    sizes = {
        "weights per rank": worker.weight_bytes,
        "cache per rank": worker.cache_bytes,
        "activations": worker.activation_bytes,
        "CUDA graphs": worker.graph_bytes,
        "transfer buffers": worker.transfer_buffer_bytes,
        "CUDA and NCCL": worker.runtime_bytes,
    }
    return {name: f"{size / GIB:,.2f} GiB" for name, size in sizes.items()}


def _capacity_rows(worker: WorkerPlan, settings: Settings, workload: Workload) -> dict[str, str]:
    in_each_replica = " in each replica" if worker.dp_size > 1 else ""
    chunk = f"{worker.chunk_size:,} tokens{in_each_replica}"
    if worker.chunk_size < 0:
        chunk = "no limit"
    if worker.is_chunk_lowered:
        chunk += ", lowered so that it costs no cache"
    requests = f"{worker.concurrent_requests:,} of {workload.request_tokens:,} tokens"
    if worker.concurrent_requests >= settings.max_running_requests:
        requests += ", the limit of --max-running-requests"
    windows = f", and {worker.window_bytes:,} for each request's windows"
    rows = {
        "bytes per token": f"{worker.bytes_per_token:,}{windows if worker.window_bytes else ''}",
        "tokens that fit": f"{worker.tokens:,}{in_each_replica}",
        "longest request": f"{worker.context_length:,} tokens",
        "prefill chunk": chunk,
    }
    return rows | {"requests at once": requests} if worker.role == "decode" else rows


def _tier_rows(worker: WorkerPlan, settings: Settings) -> dict[str, str]:
    rows = {}
    if worker.host_tier_tokens:
        size = f"{worker.host_tier_bytes / GIB:,.2f} GiB of each node's memory"
        rows["host tier"] = f"{worker.host_tier_tokens:,} tokens, in {size}"
    if worker.disk_tier_tokens:
        size = f"{settings.hicache_storage_size:,g} GB for all who share the folder"
        rows["disk tier"] = f"{worker.disk_tier_tokens:,} tokens, in {size}"
    return rows


def _handoff_rows(worker: WorkerPlan, hardware: Hardware, workload: Workload) -> dict[str, str]:
    prompt = f"a prompt of {workload.prompt_tokens:,} tokens"
    milliseconds = worker.handoff_seconds * 1000
    return {
        "hand-off": f"{worker.handoff_bytes:,} bytes for {prompt}",
        "hand-off time": f"{milliseconds:,.1f} ms at {hardware.bandwidth / 1e9:g} GB/s",
    }


def _layouts_that_fit(alternatives: tuple[Alternative, ...]) -> list[str]:
    if not alternatives:
        return [
            f"With the other flags as they are, no worker of up to {WORKER_SIZES[-1]} ranks fits."
        ]
    return ["The smallest layouts that fit:", *map(_alternative, alternatives)]


def _cost_of_decoding_under_cp(worker: WorkerPlan) -> list[str]:
    lines = [
        "With no prefill workers, decode runs under context parallelism too.",
        f"Each of {worker.cp_size} ranks keeps a whole copy of the KV cache, so a worker holds "
        f"only {worker.tokens * worker.dp_size:,} tokens.",
    ]
    if not worker.alternatives:
        return [*lines, "To avoid that, run a prefill worker, and decode with DP attention."]
    return [
        *lines,
        "Data-parallel attention holds more, though one rank then computes each prompt:",
        *map(_alternative, worker.alternatives),
    ]


def _alternative(alternative: Alternative) -> str:
    cache = f"a decode worker holds {alternative.tokens:,} tokens"
    return f"  {alternative.flags}  # {alternative.devices} GPU(s); {cache}"
