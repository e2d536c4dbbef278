"""What each request leaves behind: a span, a log line and its share of the metrics."""

import logging
import time
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from opentelemetry.trace import Span

from baton_core.tracing import mark_failed
from baton_gateway.events import Usage
from baton_gateway.request import Conversation, Request
from baton_gateway.visit import Visit

log = logging.getLogger(__name__)

_TRACED_SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")


class Meter:
    """Times and counts the tokens of one choice as they come."""

    def __init__(self, visit: Visit, *, counts_prompt: bool) -> None:
        self._visit = visit
        self._counts_prompt = counts_prompt
        self._latest: float | None = None
        self._counted = Usage()

    def time(self, tokens: int) -> None:
        now = time.monotonic()
        visit = self._visit
        if visit.first_token_seconds is None:
            visit.first_token_seconds = now - visit.started
            visit.metrics.first_token.observe(visit.first_token_seconds)
        if self._latest is not None:
            for _ in range(tokens):  # tokens that come together share their wait
                visit.metrics.inter_token.observe((now - self._latest) / tokens)
        visit.metrics.output_tokens.inc(tokens)
        self._latest = now

    def count(self, usage: Usage) -> None:
        """`usage` is the choice's so far. Its prompt's counts never change once they are known."""
        visit = self._visit
        has_new_prompt = self._counts_prompt and not self._counted.prompt_tokens
        if has_new_prompt:
            visit.metrics.prompt_tokens.inc(usage.prompt_tokens)
            visit.metrics.cached_tokens.inc(usage.cached_tokens)
        new = Usage(
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.output_tokens - self._counted.output_tokens,
            usage.reasoning_tokens - self._counted.reasoning_tokens,
        )
        visit.usage = visit.usage.plus(new, same_prompt=not has_new_prompt)
        self._counted = usage


def trace_request(span: Span, request: Request, model_name: str) -> None:
    """OpenTelemetry's `gen_ai` attributes. Those that hold the caller's text stay out."""
    if not span.is_recording():
        return
    prompt = next(iter(request.prompts), None)
    is_chat = isinstance(prompt, Conversation)
    output = prompt.output_format if isinstance(prompt, Conversation) else request.output_format
    seed = request.sampling.get("seed")
    attributes = {
        "operation.name": "chat" if is_chat else "text_completion",
        "provider.name": "baton",
        "request.model": model_name,
        "response.model": model_name,
        "request.max_tokens": request.max_tokens and min(request.max_tokens, 2**63 - 1),
        "request.choice.count": request.n if request.n > 1 else None,
        "request.seed": seed - 2**64 if seed and seed >= 2**63 else seed,  # OTLP's are signed
        "output.type": output and ("json" if output.kind == "json" else "text"),
        **{f"request.{name}": request.sampling.get(name) for name in _TRACED_SAMPLING},
    }
    _set_attributes(span, "gen_ai", attributes)


def report(visit: Visit) -> None:
    """Error messages stay out of it, since they may quote the request."""
    seconds = time.monotonic() - visit.started
    first = visit.first_token_seconds
    visit.metrics.requests.labels(visit.route, int(visit.status)).inc()
    if visit.finish_reasons:
        visit.metrics.duration.observe(seconds)
    known = {
        "id": visit.id,
        "route": visit.route,
        "status": int(visit.status),
        "code": visit.error_code,
        "seconds": round(seconds, 4),
        "first_token_seconds": first and round(first, 4),
        **asdict(visit.usage),
        "finish_reasons": sorted(set(visit.finish_reasons.values())),
        "workers": sorted(visit.workers),
        "failovers": visit.failovers,
    }
    facts = {name: value for name, value in known.items() if value is not None}
    if visit.span.is_recording():
        _set_attributes(visit.span, "baton", facts)
        _trace_outcome(visit)
    if trace_id := visit.span.get_span_context().trace_id:
        facts["trace_id"] = f"{trace_id:032x}"
    if visit.body is not None:
        facts["body"] = visit.body.decode(errors="replace")
    log.info("request", extra={"fields": facts})


def _trace_outcome(visit: Visit) -> None:
    if visit.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        mark_failed(visit.span, HTTPStatus(visit.status).phrase)
    if visit.status != HTTPStatus.OK:
        visit.span.set_attribute("error.type", visit.error_code or str(int(visit.status)))
    if visit.first_token_seconds is None:
        return
    attributes = {
        "response.finish_reasons": [reason for _, reason in sorted(visit.finish_reasons.items())],
        "response.time_to_first_chunk": visit.first_token_seconds,
        "usage.input_tokens": visit.usage.prompt_tokens,
        "usage.cache_read.input_tokens": visit.usage.cached_tokens,
        "usage.output_tokens": visit.usage.output_tokens,
        "usage.reasoning.output_tokens": visit.usage.reasoning_tokens,
    }
    _set_attributes(visit.span, "gen_ai", attributes)


def _set_attributes(span: Span, namespace: str, attributes: dict[str, Any]) -> None:
    given = {name: value for name, value in attributes.items() if value is not None}
    span.set_attributes({f"{namespace}.{name}": value for name, value in given.items()})
