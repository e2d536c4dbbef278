"""The series that come from the workers' statuses."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from baton_proto.v1.worker_pb2 import WorkerStatus

# The series' name, the field of `WorkerStatus`, and its help.
_WORKER_GAUGES = [
    ("running", "running", "Requests that hold pages."),
    ("waiting", "waiting", "Requests in the queue."),
    ("pages", "pages_total", "Pages in the cache."),
    ("pages_in_use", "pages_in_use", "Pages held by requests, not merely cached."),
]
_WORKER_COUNTERS = {
    "kv_bytes_sent": "Cache bytes sent to decode workers.",
    "kv_bytes_received": "Cache bytes received from prefill workers.",
    "handoffs": "Prompts whose pages came from a prefill worker.",
    "handoff_failures": "Prompts computed here because their hand-off failed.",
    "handoff_seconds": "Time from asking for a prompt's pages until the last is in place.",
    "draft_tokens": "Draft tokens verified.",
    "accepted_tokens": "Draft tokens accepted.",
    "verify_steps": "Times that a request's drafts were verified.",
    "preemptions": "Requests put back in the queue for want of pages, or for a higher claim.",
    "computed_tokens": "Prompt tokens run through the model.",
    "disk_errors": "Pages of the disk tier that were damaged, or could not be read or written.",
    "disk_timeouts": "Requests that stopped waiting for the disk tier.",
}
_TIER_SERIES = [
    (GaugeMetricFamily, "tier_capacity_bytes", "The size of each tier of the KV cache."),
    (GaugeMetricFamily, "tier_used_bytes", "Bytes of a tier that hold pages."),
    (CounterMetricFamily, "tier_hit_tokens", "Tokens whose pages a tier supplied."),
]
_LABELS = ["worker", "role"]


def worker_series(workers: Sequence[WorkerStatus]) -> Iterator[Metric]:
    yield from _plain_series(workers)
    yield _acceptance(workers)
    yield _queue_times(workers)
    yield from _tier_series(workers)
    yield from _expert_series(workers)


def _plain_series(workers: Sequence[WorkerStatus]) -> Iterator[Metric]:
    gauges = [(GaugeMetricFamily, *row) for row in _WORKER_GAUGES]
    counters = [(CounterMetricFamily, name, name, text) for name, text in _WORKER_COUNTERS.items()]
    for kind, name, field, about in (*gauges, *counters):
        family = kind(f"baton_worker_{name}", about, labels=_LABELS)
        for worker in workers:
            family.add_metric([worker.id, worker.role], getattr(worker, field))
        yield family


def _acceptance(workers: Sequence[WorkerStatus]) -> Metric:
    about = "Mean tokens from a verified step, since the worker started."
    lengths = GaugeMetricFamily("baton_worker_acceptance_length", about, labels=_LABELS)
    for worker in workers:
        if steps := worker.verify_steps:
            lengths.add_metric([worker.id, worker.role], 1 + worker.accepted_tokens / steps)
    return lengths


def _queue_times(workers: Sequence[WorkerStatus]) -> Metric:
    about = "From a request's arrival at a worker to its first admission there."
    times = HistogramMetricFamily("baton_worker_queue_seconds", about, labels=_LABELS)
    for worker in workers:
        if worker.queue_counts:  # release 0.1.0 has none
            bounds = [*map(str, worker.queue_bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(worker.queue_counts), strict=True))
            times.add_metric([worker.id, worker.role], buckets, worker.queue_seconds)
    return times


def _tier_series(workers: Sequence[WorkerStatus]) -> Iterator[Metric]:
    for kind, field, about in _TIER_SERIES:
        family = kind(f"baton_worker_{field}", about, labels=[*_LABELS, "tier"])
        for worker in workers:
            for tier, value in sorted(getattr(worker, field).items()):
                family.add_metric([worker.id, worker.role, tier], value)
        yield family


def _expert_series(workers: Sequence[WorkerStatus]) -> Iterator[Metric]:
    about = "Tokens that a rank's experts computed, once for each chosen expert in each layer."
    tokens = CounterMetricFamily("baton_worker_expert_tokens", about, labels=[*_LABELS, "rank"])
    about = "The busiest rank's expert tokens over the mean, since the record was last started."
    imbalance = GaugeMetricFamily("baton_worker_expert_imbalance", about, labels=_LABELS)
    for worker in workers:
        for rank, count in enumerate(worker.rank_expert_tokens):
            tokens.add_metric([worker.id, worker.role, str(rank)], count)
        if worker.expert_imbalance:
            imbalance.add_metric([worker.id, worker.role], worker.expert_imbalance)
    yield tokens
    yield imbalance
