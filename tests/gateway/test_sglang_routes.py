"""SGLang's routes for information and health."""

import asyncio

import grpc
import pytest

from baton_gateway.api import sglang_routes
from tests.gateway.harness import CONTEXT, MODEL, V32, gateway
from tests.support.waiting import eventually


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sglang_routes, "_HEALTH_REUSE_SECONDS", 0)
    monkeypatch.setattr(sglang_routes, "_BUSY_POLL_SECONDS", 0.01)


async def test_the_model_is_described_under_both_names(http):
    info = (await http.get("/model_info")).json()
    assert (await http.get("/get_model_info")).json() == info
    assert (info["model_path"], info["tokenizer_path"]) == (str(V32), str(V32))
    assert (info["served_model_name"], info["is_generation"]) == (MODEL, True)


async def test_the_acceptance_length_is_the_whole_meshs(start_worker):
    workers = [await start_worker(name) for name in "ab"]
    async with gateway(*workers) as http:
        [state] = (await http.get("/server_info")).json()["internal_states"]
        assert "avg_spec_accept_length" not in state
        for worker, steps, accepted in zip(workers, (10, 30), (30, 30), strict=True):
            worker.status.verify_steps = steps
            worker.status.accepted_tokens = accepted
        info = (await http.get("/get_server_info")).json()
    assert [state["avg_spec_accept_length"] for state in info["internal_states"]] == [2.5]
    assert (info["context_length"], info["max_total_num_tokens"]) == (CONTEXT, 16 << 20)


async def test_only_the_health_check_is_open_and_no_route_tells_a_secret(worker):
    names = ("api_key", "admin_api_key", "mesh_secret", "nats_password", "redis_password")
    async with gateway(worker, **{name: f"sesame-{name}" for name in names}) as http:
        for path in ("/server_info", "/model_info"):
            reply = await http.get(path)
            assert reply.status_code == 200 and "sesame" not in reply.text
        del http.headers["authorization"]
        assert (await http.get("/server_info")).status_code == 401
        assert (await http.post("/generate", json={"text": "Hi"})).status_code == 401
        assert (await http.get("/health_generate")).status_code == 200


async def test_many_health_checks_generate_one_token(http, worker, monkeypatch):
    monkeypatch.setattr(sglang_routes, "_HEALTH_REUSE_SECONDS", 600)
    replies = await asyncio.gather(*(http.get("/health_generate") for _ in range(20)))
    assert {reply.status_code for reply in replies} == {200}
    assert [request.max_tokens for request in worker.requests] == [1]


async def test_a_worker_that_answers_but_does_not_generate_is_unhealthy(
    http, worker, impatient, monkeypatch
):
    worker.hang_after = 0
    with monkeypatch.context() as patch:
        patch.setattr(sglang_routes, "_HEALTH_TIMEOUT_SECONDS", 0.2)
        reply = await http.get("/health_generate")
    assert reply.status_code == 503 and "No token was generated" in reply.text
    assert (await http.get("/health")).status_code == 200

    worker.hang_after = None
    worker.refusal = grpc.StatusCode.DATA_LOSS, "The logits are NaN."
    reply = await http.get("/health_generate")
    assert reply.status_code == 503 and "NaN" in reply.text

    worker.refusal = None
    assert (await http.get("/health_generate")).status_code == 200


async def test_a_full_mesh_is_healthy_while_others_get_tokens(http, worker, impatient):
    worker.refusal = grpc.StatusCode.RESOURCE_EXHAUSTED, "Full."
    check = asyncio.create_task(http.get("/health_generate"))
    await eventually(lambda: worker.requests)
    worker.refusal = None
    while not check.done():
        await http.post("/generate", json={"text": "Hello"})
    assert check.result().status_code == 200
    assert [request.max_tokens for request in worker.requests].count(1) == 1
