"""Sets OpenTelemetry up as the standard `OTEL_*` variables say. Its SDK reads the rest of them."""

import logging
import os
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from opentelemetry.propagators.composite import CompositePropagator

from baton_core.errors import StartupError
from baton_core.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)


def tracer_provider(settings: Settings, service: str, instance: str) -> "TracerProvider | None":
    """None if no span is to be exported."""
    if not (names := _exporter_names(settings)):
        return None
    # The SDK is slow to import, and most processes never need it.
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = {
        "service.name": f"baton-{service}",
        "service.namespace": settings.mesh_name,
        "service.instance.id": instance,
    }
    resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporters = _load("traces_exporter", [name for name in names if name != "otlp"])
        if "otlp" in names:
            exporters.append(_otlp_exporter(settings.otlp_traces_endpoint))
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter))
    except ValueError as error:
        raise StartupError(f"an OTEL_* variable is wrong: {error}") from None
    return provider


def propagator() -> CompositePropagator:
    names = _names("OTEL_PROPAGATORS") or ["tracecontext"]
    return CompositePropagator([] if "none" in names else _load("propagator", names))


def _exporter_names(settings: Settings) -> list[str]:
    names = _names("OTEL_TRACES_EXPORTER")
    if "none" in names or _names("OTEL_SDK_DISABLED") == ["true"]:
        return []
    is_wanted = settings.enable_trace or settings.otlp_traces_endpoint or _otlp("ENDPOINT")
    return names or (["otlp"] if is_wanted else [])


def _otlp_exporter(endpoint: str | None) -> "SpanExporter":
    """With no endpoint, each exporter reads it from the variables."""
    url = endpoint or _otlp("ENDPOINT")
    has_no_scheme = bool(url) and "://" not in url
    asks_for_http = url.endswith("/v1/traces") or _otlp("PROTOCOL").startswith("http")
    if asks_for_http and not has_no_scheme:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    # A bare HOST:PORT is plaintext unless a variable speaks of TLS. The SDK would default to TLS.
    speaks_of_tls = _otlp("INSECURE") or _otlp("CERTIFICATE")
    insecure = True if has_no_scheme and not speaks_of_tls else None
    return grpc.OTLPSpanExporter(endpoint, insecure=insecure)


def _load(kind: str, names: list[str]) -> list[Any]:
    """The standard has unknown names skipped, since one set of variables serves many programs."""
    installed = entry_points(group=f"opentelemetry_{kind}")
    for name in set(names) - installed.names:
        log.warning("OpenTelemetry's %s %r is not installed", kind.replace("_", " "), name)
    return [installed[name].load()() for name in names if name in installed.names]


def _names(variable: str) -> list[str]:
    return os.getenv(variable, "").lower().replace(",", " ").split()


def _otlp(name: str) -> str:
    for_traces = os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")
