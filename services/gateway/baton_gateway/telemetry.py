"""What is recorded of each request: a span, a log line and its share of the metrics."""

import logging
import time
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from typing import Any

from opentelemetry.trace import Span

from baton_core.tracing import mark_failed
from baton_gateway.events import Usage
from baton_gateway.request import Conversation, Request
from baton_gateway.request_context import RequestContext

log = logging.getLogger(__name__)

_TRACED_SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")


class TokenMeter:
    """Times and counts the tokens of one choice as they come."""

    def __init__(self, context: RequestContext, *, counts_prompt: bool) -> None:
        self._context = context
        self._counts_prompt = counts_prompt
        self._latest: float | None = None
        self._counted = Usage()
        self._tenant_tokens = partial(context.metrics.tenant_tokens.labels, context.tenant.name)
        self._output_counter = self._tenant_tokens("output")

    def time(self, tokens: int) -> None:
        now = time.monotonic()
        context = self._context
        if context.first_token_seconds is None:
            context.first_token_seconds = now - context.started
            context.metrics.first_token.observe(context.first_token_seconds)
        if self._latest is not None:
            for _ in range(tokens):  # tokens that come together share their wait
                context.metrics.inter_token.observe((now - self._latest) / tokens)
        context.metrics.output_tokens.inc(tokens)
        self._latest = now

    def count(self, usage: Usage) -> None:
        """`usage` is the choice's so far. Its prompt's counts never change once they are known."""
        context = self._context
        has_new_prompt = self._counts_prompt and not self._counted.prompt_tokens
        if has_new_prompt:
            context.metrics.prompt_tokens.inc(usage.prompt_tokens)
            context.metrics.cached_tokens.inc(usage.cached_tokens)
            self._tenant_tokens("prompt").inc(usage.prompt_tokens)
            self._tenant_tokens("cached").inc(usage.cached_tokens)
        new = Usage(
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.output_tokens - self._counted.output_tokens,
            usage.reasoning_tokens - self._counted.reasoning_tokens,
        )
        self._output_counter.inc(new.output_tokens)
        context.usage = context.usage.plus(new, same_prompt=not has_new_prompt)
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


def record_request(context: RequestContext) -> None:
    """Error messages stay out of it, since they may quote the request."""
    seconds = time.monotonic() - context.started
    first = context.first_token_seconds
    context.metrics.requests.labels(context.route, int(context.status)).inc()
    context.metrics.tenant_requests.labels(context.tenant.name, int(context.status)).inc()
    if context.finish_reasons:
        context.metrics.duration.observe(seconds)
    known = {
        "id": context.id,
        "request_id": context.request_id,
        "tenant": context.tenant.name,
        "route": context.route,
        "status": int(context.status),
        "code": context.error_code,
        "seconds": round(seconds, 4),
        "first_token_seconds": first and round(first, 4),
        **asdict(context.usage),
        "finish_reasons": sorted(set(context.finish_reasons.values())),
        "workers": sorted(context.workers),
        "failovers": context.failovers,
    }
    facts = {name: value for name, value in known.items() if value is not None}
    if context.span.is_recording():
        _set_attributes(context.span, "baton", facts)
        _trace_outcome(context)
    if trace_id := context.span.get_span_context().trace_id:
        facts["trace_id"] = f"{trace_id:032x}"
    if context.body is not None:
        facts["body"] = context.body.decode(errors="replace")
    log.info("request", extra={"fields": facts})


def _trace_outcome(context: RequestContext) -> None:
    if context.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        mark_failed(context.span, HTTPStatus(context.status).phrase)
    if context.status != HTTPStatus.OK:
        context.span.set_attribute("error.type", context.error_code or str(int(context.status)))
    if context.first_token_seconds is None:
        return
    attributes = {
        "response.finish_reasons": [reason for _, reason in sorted(context.finish_reasons.items())],
        "response.time_to_first_chunk": context.first_token_seconds,
        "usage.input_tokens": context.usage.prompt_tokens,
        "usage.cache_read.input_tokens": context.usage.cached_tokens,
        "usage.output_tokens": context.usage.output_tokens,
        "usage.reasoning.output_tokens": context.usage.reasoning_tokens,
    }
    _set_attributes(context.span, "gen_ai", attributes)


def _set_attributes(span: Span, namespace: str, attributes: dict[str, Any]) -> None:
    given = {name: value for name, value in attributes.items() if value is not None}
    span.set_attributes({f"{namespace}.{name}": value for name, value in given.items()})
