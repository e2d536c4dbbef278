"""OpenTelemetry spans. Parents are passed by hand, since a request's work is spread over tasks and
generators."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton_core import otel
from baton_core.access import Metadata
from baton_core.settings import Settings

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2


class Tracing:
    def __init__(self, settings: Settings, service: str, instance: str) -> None:
        self._provider = otel.tracer_provider(settings, service, instance)
        # OTEL_PROPAGATORS concerns clients. Within the mesh, calls always carry a `traceparent`.
        self._callers = otel.propagator() if service == "gateway" else _PROPAGATOR
        self._tracer = (self._provider or trace.NoOpTracerProvider()).get_tracer("baton")

    def serve(self, name: str, headers: Mapping[str, str]) -> Span:
        """A span that continues the caller's trace, if there is one."""
        return self._start(name, self._callers.extract(headers), SpanKind.SERVER)

    def call(self, name: str, parent: Span) -> Span:
        return self._start(name, trace.set_span_in_context(parent), SpanKind.CLIENT)

    async def close(self) -> None:
        if self._provider:
            with suppress(TimeoutError):  # the collector may be down
                await asyncio.wait_for(asyncio.to_thread(self._provider.shutdown), _FLUSH_SECONDS)

    def _start(self, name: str, parent: Context, kind: SpanKind) -> Span:
        # An exception may quote a prompt, and the commonest one is only a cancellation.
        return self._tracer.start_span(
            name, parent, kind, record_exception=False, set_status_on_exception=False
        )


def trace_metadata(span: Span) -> Metadata:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return tuple(headers.items())


def mark_failed(span: Span, cause: str) -> None:
    span.set_status(StatusCode.ERROR, cause)
