"""What the gateway tells Prometheus and OpenTelemetry about a request."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families

from baton_core.tracing import Tracing
from tests.gateway.harness import HELLO, MODEL, gateway, running
from tests.support.waiting import eventually


async def totals(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {family.name.removeprefix("baton_"): family.samples for family in families}


async def test_prompts_hits_and_failovers_are_counted_before_the_reply_ends(start_worker):
    workers = [await start_worker(f"decode-{number}") for number in range(2)]
    for worker in workers:
        worker.hang_after = 2

    async def count(name):
        return (await totals(http))[name][0].value

    async with (
        gateway(*workers) as http,
        running(http.post("/v1/completions", json={"prompt": [5] * 7})) as reply,
    ):
        await eventually(lambda: count("output_tokens"))
        assert (await count("prompt_tokens"), await count("cached_tokens")) == (7, 1)
        await next(worker for worker in workers if worker.running).stop()
        assert await eventually(lambda: count("failovers")) == 1
        assert await count("prompt_tokens") == 7 and not reply.done()


async def test_a_span_has_the_standard_attributes_and_no_text(http, monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    start = provider.get_tracer("test").start_as_current_span
    monkeypatch.setattr(Tracing, "serve", lambda _, route, headers: start(route))
    body = {"messages": HELLO, "n": 2, "max_tokens": 3, "temperature": 0, "seed": -1, "stop": "END"}
    reply = (await http.post("/v1/chat/completions", json=body)).json()
    [span] = await eventually(exporter.get_finished_spans)
    found = {name: value for name, value in span.attributes.items() if name.startswith("gen_ai.")}
    assert found.keys() <= {each for each in vars(gen_ai_attributes).values() if type(each) is str}
    assert found.pop("gen_ai.response.time_to_first_chunk") > 0
    assert {name.removeprefix("gen_ai."): value for name, value in found.items()} == {
        "operation.name": "chat",
        "provider.name": "baton",
        "request.model": MODEL,
        "request.max_tokens": 3,
        "request.choice.count": 2,
        "request.temperature": 0,
        "request.seed": -1,
        "request.stream": False,
        "response.id": reply["id"],
        "response.model": MODEL,
        "response.finish_reasons": ("length", "length"),
        "usage.input_tokens": reply["usage"]["prompt_tokens"],
        "usage.cache_read.input_tokens": 1,
        "usage.output_tokens": 6,
        "usage.reasoning.output_tokens": 0,
    }
