"""What each request leaves behind: a span, a log line and its share of the metrics."""

import logging
import time
from dataclasses import asdict
from http import HTTPStatus

from baton_core.tracing import mark_failed
from baton_gateway.events import Usage
from baton_gateway.metrics import Metrics
from baton_gateway.visit import Visit

log = logging.getLogger(__name__)


class Pace:
    """Times the tokens of one choice."""

    def __init__(self, visit: Visit, metrics: Metrics) -> None:
        self._visit, self._metrics = visit, metrics
        self._latest: float | None = None

    def count(self, tokens: int) -> None:
        now, visit = time.monotonic(), self._visit
        if visit.first_token_seconds is None:
            visit.first_token_seconds = now - visit.started
            self._metrics.first_token.observe(visit.first_token_seconds)
        if self._latest is not None:
            for _ in range(tokens):  # tokens that come together share their wait
                self._metrics.inter_token.observe((now - self._latest) / tokens)
        self._metrics.output_tokens.inc(tokens)
        self._latest = now


class Tally:
    """Adds one choice's counts to its request's and to the metrics, as they grow."""

    def __init__(self, visit: Visit, metrics: Metrics, *, counts_prompt: bool) -> None:
        self._visit = visit
        self._metrics = metrics
        self._counts_prompt = counts_prompt
        self._usage = Usage()
        self._failovers = 0

    def count(self, usage: Usage, failovers: int) -> None:
        """Both are the choice's totals so far."""
        before = self._usage
        new = Usage(
            usage.prompt_tokens - before.prompt_tokens,
            usage.cached_tokens - before.cached_tokens,
            usage.output_tokens - before.output_tokens,
            usage.reasoning_tokens - before.reasoning_tokens,
        )
        self._usage = usage
        self._visit.usage = self._visit.usage.plus(new, same_prompt=not self._counts_prompt)
        if new.prompt_tokens and self._counts_prompt:
            self._metrics.prompt_tokens.inc(new.prompt_tokens)
            self._metrics.cached_tokens.inc(new.cached_tokens)
        if failovers > self._failovers:
            self._visit.failovers += failovers - self._failovers
            self._metrics.failovers.inc(failovers - self._failovers)
            self._failovers = failovers


def report(visit: Visit, metrics: Metrics) -> None:
    """Error messages stay out of it, since they may quote the request."""
    seconds, first = time.monotonic() - visit.started, visit.first_token_seconds
    metrics.requests.labels(visit.route, int(visit.status)).inc()
    if visit.finish_reasons:
        metrics.duration.observe(seconds)
    known = {
        "id": visit.id,
        "route": visit.route,
        "status": int(visit.status),
        "code": visit.error_code,
        "seconds": round(seconds, 4),
        "first_token_seconds": first and round(first, 4),
        **asdict(visit.usage),
        "finish_reasons": sorted(visit.finish_reasons),
        "workers": sorted(visit.workers),
        "failovers": visit.failovers,
    }
    facts = {name: value for name, value in known.items() if value is not None}
    visit.span.set_attributes({f"baton.{name}": value for name, value in facts.items()})
    if visit.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        mark_failed(visit.span, HTTPStatus(visit.status).phrase)
    if trace_id := visit.span.get_span_context().trace_id:
        facts["trace_id"] = f"{trace_id:032x}"
    if visit.body is not None:
        facts["body"] = visit.body.decode(errors="replace")
    log.info("request", extra={"fields": facts})
