"""The series at /metrics. Workers have no HTTP port, so every gateway reports theirs."""

from collections.abc import Iterator, Sequence, Set

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_proto.v1.worker_pb2 import WorkerStatus

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_BUCKETS = [round(bound, 4) for bound in _SECONDS]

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
    "preemptions": "Requests put back in the queue for want of pages.",
}
_LABELS = ["worker", "role"]


class Metrics(Collector):
    def __init__(self, roles_seen: Set[str]) -> None:
        self._roles_seen = roles_seen
        self._registry = registry = CollectorRegistry()
        self._workers: Sequence[WorkerStatus] = ()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", about, registry=registry, buckets=_BUCKETS)

        self.first_token = seconds("time_to_first_token", "From a request to its first token.")
        self.inter_token = seconds("inter_token_latency", "From each token to the next.")
        self.duration = seconds("request_duration", "From a served request to its last token.")
        self.requests = counter("requests", "Requests; 499 if the client left.", "route", "status")
        self.finished = counter("finished", "Choices, by finish reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that a cache supplied.")
        self.output_tokens = counter("output_tokens", "Generated tokens.")
        self.failovers = counter("failovers", "Times that a choice had to leave its worker.")
        self.parser_recoveries = counter("parser_recoveries", "Malformed calls that were mended.")
        self.in_flight = Gauge("baton_requests_in_flight", "Open requests.", registry=registry)

    def render(self, workers: Sequence[WorkerStatus]) -> bytes:
        self._workers = workers
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        about = "Workers that answer, for each role that this gateway has heard from."
        counts = GaugeMetricFamily("baton_workers", about, labels=["role"])
        for role in sorted(self._roles_seen):
            counts.add_metric([role], sum(worker.role == role for worker in self._workers))
        yield counts
        for name, field, about in _WORKER_GAUGES:
            yield self._fill(
                GaugeMetricFamily(f"baton_worker_{name}", about, labels=_LABELS), field
            )
        for name, about in _WORKER_COUNTERS.items():
            yield self._fill(
                CounterMetricFamily(f"baton_worker_{name}", about, labels=_LABELS), name
            )
        about = "Mean tokens from a verified step, since the worker started."
        lengths = GaugeMetricFamily("baton_worker_acceptance_length", about, labels=_LABELS)
        for worker in self._workers:
            if steps := worker.verify_steps:
                lengths.add_metric([worker.id, worker.role], 1 + worker.accepted_tokens / steps)
        yield lengths
        yield from self._expert_series()

    def _expert_series(self) -> Iterator[Metric]:
        about = "Tokens that a rank's experts computed, once for each chosen expert in each layer."
        tokens = CounterMetricFamily("baton_worker_expert_tokens", about, labels=[*_LABELS, "rank"])
        about = "The busiest rank's expert tokens over the mean, since the record was last started."
        imbalance = GaugeMetricFamily("baton_worker_expert_imbalance", about, labels=_LABELS)
        for worker in self._workers:
            for rank, count in enumerate(worker.rank_expert_tokens):
                tokens.add_metric([worker.id, worker.role, str(rank)], count)
            if worker.expert_imbalance:
                imbalance.add_metric([worker.id, worker.role], worker.expert_imbalance)
        yield tokens
        yield imbalance

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, field: str) -> Metric:
        for worker in self._workers:
            family.add_metric([worker.id, worker.role], getattr(worker, field))
        return family
