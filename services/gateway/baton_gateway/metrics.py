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
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_gateway.worker_metrics import worker_series
from baton_proto.v1.worker_pb2 import WorkerStatus

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_BUCKETS = [round(bound, 4) for bound in _SECONDS]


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
        self.tenant_requests = counter("tenant_requests", "Requests, by key.", "tenant", "status")
        about = "Prompt, cached and output tokens, by key."
        self.tenant_tokens = counter("tenant_tokens", about, "tenant", "kind")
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
        yield from worker_series(self._workers)
