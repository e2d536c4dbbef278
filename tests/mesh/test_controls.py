"""The controls and the tenants' caches, on real workers behind two gateways."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest

from baton_proto.v1.control_pb2 import RequestFilter
from baton_proto.v1.control_pb2_grpc import ControlStub
from tests.gateway.harness import frames, gateway
from tests.mesh.local import started
from tests.support.served import baton
from tests.support.tiers import disk, page_files
from tests.support.waiting import eventually

KEYS = {"api_key": "alice bob", "admin_api_key": "root"}
PROMPT = list(range(10, 110))
ENDLESS = {"prompt": [5, 6], "max_tokens": 1000, "ignore_eos": True}
CONTROLS = [
    *(("GET", path) for path in ("/flush_cache", "/requests", "/start_profile", "/stop_profile")),
    *(("POST", path) for path in ("/flush_cache", "/reset_prefix_cache", "/abort_request")),
    *(("POST", f"/{verb}_profile") for verb in ("start", "stop")),
    *(("POST", path) for path in ("/clear_hicache_storage_backend", "/abort_requests")),
    ("POST", "/hicache/storage-backend/clear"),
    ("DELETE", "/workers/any"),
]


def using(key):
    return {"authorization": f"Bearer {key}"}


@asynccontextmanager
async def mesh(*roles, keys=KEYS, **flags):
    async with (
        started(*roles, **keys | flags) as workers,
        gateway(*workers, **keys, failover_timeout=30) as one,
        gateway(*workers, **keys) as other,
    ):
        yield workers, one, other


def complete(http, key, **body):
    body = {"prompt": PROMPT, "max_tokens": 1} | body
    return http.post("/v1/completions", json=body, headers=using(key))


async def cached(http, key, **body):
    usage = (await complete(http, key, **body)).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


async def written(workers):
    await eventually(lambda: all(worker.engine.is_idle for worker in workers))


def slow_down(workers):
    for worker in workers:
        worker.before_step = lambda command, worker=worker: worker.is_stopping.wait(0.02)


@pytest.mark.parametrize("keys", [KEYS, {"api_key": "alice"}], ids=["admin key", "no admin key"])
async def test_no_control_serves_an_ordinary_key(keys):
    async with mesh("decode", keys=keys) as ([worker], http, _):
        for method, path in CONTROLS:
            for key, status in ("alice", 403), ("wrong", 401):
                reply = await http.request(
                    method, path, json={"abort_all": True}, headers=using(key)
                )
                assert reply.status_code == status, path
        experts = await http.post("/start_expert_distribution_record")
        assert experts.status_code == 403
        stub = ControlStub(worker.channel)
        for method in "FlushCache", "ListRequests", "Abort", "Drain", "StartProfile", "StopProfile":
            with pytest.raises(grpc.aio.AioRpcError, match=r"UNAUTHENTICATED|PERMISSION_DENIED"):
                await getattr(stub, method)(RequestFilter(), metadata=list(using("alice").items()))


async def test_with_no_keys_the_controls_are_open_and_an_admin_key_alone_closes_them():
    async with mesh("decode", keys={}) as (_, http, _):
        assert (await http.post("/flush_cache")).status_code == 200
    async with mesh("decode", keys={"admin_api_key": "root"}) as (_, http, _):
        assert (await complete(http, "anything")).status_code == 200
        assert (await http.post("/flush_cache")).status_code == 401
        assert (await http.post("/flush_cache", headers=using("root"))).status_code == 200


async def test_a_prompt_of_another_key_or_salt_is_a_full_miss_until_a_flush_forgets_all(tmp_path):
    async with mesh("prefill", "decode", **disk(tmp_path)) as (workers, one, other):
        callers = [("alice", {}), ("bob", {}), ("bob", {"cache_salt": "x"})]
        for key, body in callers:
            before = sum(worker.status.computed_tokens for worker in workers)
            assert await cached(one, key, **body) == 0
            assert sum(worker.status.computed_tokens for worker in workers) - before == 99
        await written(workers)
        assert (await one.post("/reset_prefix_cache", headers=using("root"))).status_code == 200
        assert [await cached(other, key, **body) for key, body in callers] == [96] * 3
        await written(workers)

        metrics = (await one.get("/metrics")).text
        decode = f'role="decode",tier="host",worker="{workers[1].status.id}"'
        assert f"baton_worker_tier_hit_tokens_total{{{decode}}} 288.0" in metrics
        for worker in workers:
            labels = f'role="{worker.role}",worker="{worker.status.id}"'
            assert f"baton_worker_queue_seconds_count{{{labels}}} 6.0" in metrics
        ran = await asyncio.to_thread(baton, "status", "--url", one.base_url, "--api-key", "bob")
        assert any(line.split()[1::5] == ["host", "288"] for line in ran.out.splitlines()), ran.out

        flushed = await other.post("/flush_cache", headers=using("root"))
        assert len(flushed.json()["workers"]) == 2 and not page_files(tmp_path)
        assert await cached(one, "alice") == 0


async def test_a_request_is_listed_and_aborted_through_another_gateway_by_its_owner_alone():
    async with mesh("decode") as (workers, one, other):
        slow_down(workers)

        async def abort(key, **body):
            reply = await other.post("/abort_request", json=body, headers=using(key))
            return reply.json()["aborted"]

        async def listed():
            requests = (await other.get("/requests", headers=using("root"))).json()["requests"]
            return {(each["tenant"], each["request_id"]) for each in requests}

        whole = asyncio.create_task(complete(one, "alice", rid="a", n=2, **ENDLESS))
        stream = asyncio.create_task(complete(one, "bob", rid="b", stream=True, **ENDLESS))
        local = asyncio.create_task(complete(other, "bob", rid="c", **ENDLESS))
        await eventually(lambda: workers[0].engine.request_count == 4)
        assert await listed() == {("key-1", "a"), ("key-2", "b"), ("key-2", "c")}
        assert await abort("bob", rid="a") == await abort("alice", request_ids=["b", "c"]) == []
        assert len(await listed()) == 3

        assert await abort("alice", rid="cmpl-a") == ["a"]
        assert ((await whole).status_code, (await whole).json()["error"]["code"]) == (
            499,
            "aborted",
        )
        assert await abort("root", abort_all=True) == ["b", "c"]
        assert frames(await stream)[-1]["error"]["code"] == "aborted"
        assert (await local).status_code == 499
        assert (await other.post("/abort_request", json={})).status_code == 400


async def test_a_drained_worker_finishes_its_requests_and_ends():
    async with mesh("decode", "decode") as (workers, http, _):
        slow_down(workers)
        running = asyncio.create_task(complete(http, "alice", **ENDLESS | {"max_tokens": 40}))
        [busy] = await eventually(lambda: [each for each in workers if each.engine.request_count])
        drained = await http.delete(f"/workers/{busy.status.id}", headers=using("root"))
        assert drained.status_code == 200 and not busy.task.done()
        assert (await complete(http, "alice")).status_code == 200
        assert (await running).json()["usage"]["completion_tokens"] == 40
        await busy.task
        assert (await http.delete("/workers/none", headers=using("root"))).status_code == 404


async def test_a_profile_holds_the_steps_between_its_start_and_its_stop(tmp_path):
    async def control(path, **body):
        return await http.post(path, json=body, headers=using("root"))

    async with mesh("decode", profile_dir=tmp_path) as (_, http, _):
        assert "no profile is running" in (await control("/stop_profile")).text
        for limit, steps in ({}, 6), ({"num_steps": 2}, 2):
            assert (await control("/start_profile", **limit)).status_code == 200
            assert (await control("/start_profile")).status_code == 400
            await complete(http, "alice", max_tokens=6, ignore_eos=True)
            [[file]] = (await control("/stop_profile")).json()["files"].values()
            events = json.loads(await asyncio.to_thread(Path(file).read_text))["traceEvents"]
            assert sum(event["name"].startswith("forward: 1 req") for event in events) == steps
    async with mesh("decode", profile_dir=Path(file) / "folder") as (_, http, _):
        assert "Not a directory" in (await control("/start_profile")).text
        assert (await complete(http, "alice")).status_code == 200


async def test_a_higher_priority_preempts_and_changes_no_reply():
    body = {"max_tokens": 30, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    async with mesh("prefill", "decode", keys={}, max_running_requests=1) as (workers, http, _):
        alone = (await complete(http, "any", **body)).json()["choices"]
        slow_down(workers)
        low = asyncio.create_task(complete(http, "any", **body))
        await eventually(lambda: any(each.generated for each in workers[1].engine.sequences()))
        assert (await complete(http, "any", priority=1)).status_code == 200
        assert not low.done() and workers[1].status.preemptions == 1
        assert (await low).json()["choices"] == alone
