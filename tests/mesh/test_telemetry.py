"""Traces, metrics, logs and `baton status`, for one request through all three services."""

import asyncio
import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_core.logs import _Json
from tests.gateway.harness import gateway
from tests.mesh.local import Brake, started
from tests.support.collectors import grpc_collector, http_collector
from tests.support.mesh import run_baton

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
KEY, PRIVATE = "the-api-key", "OWL=41\nFOX=17\nWhat is OWL?"
CHAT = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 12, "ignore_eos": True}
FLAGS = {"api_key": KEY, "speculative_algorithm": "EAGLE"}


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
async def test_one_trace_joins_the_caller_and_the_three_services(collector):
    async with collector(exports := []) as endpoint:
        flags = FLAGS | {"otlp_traces_endpoint": endpoint}
        async with (
            started("decode", "prefill", **flags) as workers,
            gateway(*workers, **flags) as http,
        ):
            headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
            assert (await http.post("/v1/chat/completions", json=CHAT, headers=headers)).is_success
    children = {}
    for batch in (batch for export in exports for batch in export.resource_spans):
        (service,) = [a.value for a in batch.resource.attributes if a.key == "service.name"]
        for span in (span for scope in batch.scope_spans for span in scope.spans):
            assert span.trace_id.hex() == TRACE and span.parent_span_id.hex() not in children
            children[span.parent_span_id.hex()] = service.string_value, span
    chain, parent = [], CALLER
    while children:
        service, span = children.pop(parent)
        chain.append((service, span.name))
        parent = span.span_id.hex()
    assert chain == [
        ("baton-gateway", "/v1/chat/completions"),
        ("baton-gateway", "attempt"),
        ("baton-decode", "decode"),
        ("baton-decode", "transfer"),
        ("baton-prefill", "prefill"),
    ]
    assert KEY not in str(exports) and "OWL" not in str(exports)


async def test_metrics_count_what_happened():
    async with (
        started("decode", "decode", "prefill", **FLAGS) as workers,
        gateway(*workers, **FLAGS) as http,
    ):
        brake = Brake(workers[:2], 2)
        moving = asyncio.create_task(http.post("/v1/chat/completions", json=CHAT))
        await (await brake.stopped).stop()
        replies = [await moving, await http.post("/v1/chat/completions", json=CHAT)]
        await http.post("/v1/chat/completions", json={})
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s for s in samples if s.name == f"baton_{name}"]
        assert found, name
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    usages = [reply.json()["usage"] for reply in replies]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert (total("requests_total", status="200"), total("requests_total", status="400")) == (2, 1)
    assert total("finished_total", reason="length") == 2
    assert total("time_to_first_token_seconds_count") == 2
    assert 12 <= total("inter_token_latency_seconds_count") < total("output_tokens_total") == 24
    assert total("prompt_tokens_total") == 2 * usages[0]["prompt_tokens"]
    assert total("cached_tokens_total") == cached > 0
    assert total("failovers_total") == 1
    assert total("worker_kv_bytes_sent_total") > total("worker_kv_bytes_received_total") > 0
    assert total("worker_handoffs_total") >= 1 and total("worker_acceptance_length") >= 1
    assert total("worker_pages", role="decode") == 512
    assert total("worker_pages_in_use") == total("worker_waiting") == 0


@pytest.mark.parametrize("log_requests", [False, True])
async def test_a_request_is_one_log_line_with_no_key_and_by_default_no_text(log_requests, caplog):
    caplog.set_level(logging.DEBUG, "baton_gateway")
    flags = FLAGS | {"log_requests": log_requests}
    async with started("decode", **flags) as workers, gateway(*workers, **flags) as http:
        reply = (await http.post("/v1/chat/completions", json=CHAT)).json()
        await http.post("/v1/chat/completions", json=CHAT | {"tool_choice": PRIVATE})
    lines = [_Json("gateway").format(record) for record in caplog.records]
    served, refused = [line for line in map(json.loads, lines) if line["message"] == "request"]
    assert served["id"] in reply["id"] and served["workers"] == [workers[0].status.id]
    assert (served["status"], served["output_tokens"], refused["status"]) == (200, 12, 400)
    text = "".join(lines)
    assert KEY not in text and "\n" not in text and ("OWL" in text) == log_requests


@pytest.mark.slow
async def test_status_shows_each_worker_and_fails_when_none_would_serve():
    async with (
        started("decode", "prefill", tp_size=2, attn_cp_size=2, **FLAGS) as (decode, prefill),
        gateway(decode, prefill, **FLAGS) as http,
    ):
        status = ("status", "--url", http.base_url, "--api-key", KEY)
        await http.post("/v1/chat/completions", json=CHAT)
        shown = await asyncio.to_thread(run_baton, *status)
        print(shown.stdout)
        title, _, _, first, second = shown.stdout.splitlines()
        assert shown.returncode == 0 and title.endswith(": serving")
        assert first.startswith(decode.status.id) and "cp=2" in second
        await decode.stop()
        shown = await asyncio.to_thread(run_baton, *status, "--json")
    assert shown.returncode == 1 and "No decode worker" in json.loads(shown.stdout)["problem"]
