"""The standard OTEL_* variables, against collectors that speak OTLP."""

import os
from contextlib import asynccontextmanager

import pytest
import trustme
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from baton_core.access import Trust
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK
from baton_core.settings import Settings
from baton_core.tracing import Tracing
from tests.support.collectors import grpc_collector, http_collector

TRACE = "0af7651916cd43dd8448eb211c80319c"
CALLER = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}


@pytest.fixture
def otel(monkeypatch):
    """Sets variables by their names after `OTEL_`."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", str(value))

    return set_variables


@pytest.fixture(autouse=True)
def patient_flush(monkeypatch):
    monkeypatch.setattr("baton_core.tracing._FLUSH_SECONDS", 60)


async def trace_once(service="gateway", **flags):
    tracing = Tracing(Settings.load(**flags), service, "the-instance")
    with tracing.serve("request", CALLER) as span:
        trace = f"{span.get_span_context().trace_id:032x}"
    await tracing.close()
    return trace


@asynccontextmanager
async def tls_collector(exports, folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(folder / "leaf")
    tls = Trust.of(Settings.load(tls_cert=folder / "leaf", tls_key=folder / "leaf")).tls
    async with grpc_collector(exports, tls) as endpoint:
        yield endpoint


@pytest.mark.parametrize("prefix", ["EXPORTER_OTLP_", "EXPORTER_OTLP_TRACES_"])
async def test_a_certificate_reaches_a_collector_behind_tls(otel, prefix, tmp_path):
    async with tls_collector(exports := [], tmp_path) as endpoint:
        otel(**{f"{prefix}ENDPOINT": endpoint, f"{prefix}CERTIFICATE": tmp_path / "ca"})
        await trace_once()
    assert len(exports) == 1


@pytest.mark.parametrize(
    ("variables", "exported"),
    [
        ({}, True),
        ({"EXPORTER_OTLP_INSECURE": ""}, True),
        ({"EXPORTER_OTLP_INSECURE": "false"}, False),
        ({"EXPORTER_OTLP_INSECURE": "true", "EXPORTER_OTLP_TRACES_INSECURE": "FALSE"}, False),
        ({"EXPORTER_OTLP_INSECURE": "false", "EXPORTER_OTLP_TRACES_INSECURE": "true"}, True),
        ({"EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, True),  # HOST:PORT is always gRPC
        ({"TRACES_EXPORTER": "none"}, False),
        ({"TRACES_EXPORTER": "otlp,absent"}, True),
        ({"SDK_DISABLED": "True"}, False),
        ({"TRACES_SAMPLER": "always_off"}, False),
    ],
)
async def test_what_reaches_a_plaintext_collector(otel, variables, exported):
    if not exported:
        otel(EXPORTER_OTLP_TIMEOUT=0.5)
    otel(**variables)
    async with grpc_collector(exports := []) as endpoint:
        await trace_once(otlp_traces_endpoint=endpoint)
    assert len(exports) == exported


async def test_the_protocol_and_a_base_url_choose_http(otel):
    async with http_collector(exports := []) as url:
        base = url.removesuffix("/v1/traces")
        otel(EXPORTER_OTLP_PROTOCOL="http/protobuf", EXPORTER_OTLP_ENDPOINT=base)
        await trace_once()
    assert len(exports) == 1


async def test_naming_an_exporter_turns_tracing_on(otel, monkeypatch):
    monkeypatch.setattr(ConsoleSpanExporter, "export", lambda _, spans: printed.extend(spans))
    printed = []
    otel(TRACES_EXPORTER="console")
    await trace_once()
    assert [span.name for span in printed] == ["request"]


@pytest.mark.parametrize(
    ("variables", "name", "namespace"),
    [
        ({}, "baton-gateway", "default"),
        ({"RESOURCE_ATTRIBUTES": "service.name=a,service.namespace=ml"}, "a", "ml"),
        ({"RESOURCE_ATTRIBUTES": "service.name=a", "SERVICE_NAME": "b"}, "b", "default"),
    ],
)
async def test_the_variables_name_the_service(otel, variables, name, namespace):
    otel(**variables)
    async with grpc_collector(exports := []) as endpoint:
        await trace_once(otlp_traces_endpoint=endpoint)
    attributes = exports[0].resource_spans[0].resource.attributes
    found = {each.key: each.value.string_value for each in attributes}
    assert (found["service.name"], found["service.namespace"]) == (name, namespace)
    assert found["service.instance.id"] == "the-instance"


@pytest.mark.parametrize(
    ("propagators", "service", "continues"),
    [
        ("none", "gateway", False),
        ("none", "decode", True),
        ("absent,tracecontext", "gateway", True),
    ],
)
async def test_propagators_concern_only_clients(otel, propagators, service, continues, caplog):
    otel(PROPAGATORS=propagators)
    async with grpc_collector([]) as endpoint:
        assert (await trace_once(service, otlp_traces_endpoint=endpoint) == TRACE) == continues
    assert ("'absent' is not installed" in caplog.text) == ("absent" in propagators)


def test_an_impossible_value_ends_start_up(otel):
    otel(TRACES_EXPORTER="console", BSP_MAX_QUEUE_SIZE=-1)
    with pytest.raises(StartupError, match="max_queue_size"):
        Tracing(Settings.load(), "gateway", "the-instance")
