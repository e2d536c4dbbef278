"""`baton serve`, and the three services one by one, on a random V3.2."""

import json
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import psutil
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from baton_cli.brokers import find_broker
from baton_core.network import LOOPBACK, free_port
from tests.support.checkpoints import OTHER_SHAPE, TOPK, random_prompt, write_v32
from tests.support.mesh import Command, Gateway, alive, run_baton, serve
from tests.support.oracle import oracle
from tests.support.waiting import wait_for
from tools.random_checkpoint import add_tokenizer

pytestmark = pytest.mark.slow

EXACT = ("--dtype", "float32")
ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}


def check_through_http(mesh, model, k):
    judge, prompts = oracle(model), [random_prompt(n) for n in (1, k - 1, k, k + 1, 10 * k)]
    errors = [judge.check(prompt, mesh.score(prompt)) for prompt in prompts]
    for prompt in prompts:
        cached = mesh.score(prompt, echo=False)
        assert cached.cached_tokens == (len(prompt) - 1) // 4 * 4
        errors.append(judge.check(prompt, cached))
    mixed = prompts + [random_prompt(len(prompt), seed=1) for prompt in prompts]
    with ThreadPoolExecutor(len(mixed)) as pool:
        replies = pool.map(lambda i: mesh.score(mixed[i], 12, echo=i % 2 == 0), range(len(mixed)))
        errors += map(judge.check, mixed, list(replies))
    print(f"worst error: {max(errors):.1e}")
    assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received") > 0
    assert mesh.total("pages_in_use") == 0


@pytest.mark.skipif(not find_broker("nats"), reason="nats-server is not installed")
def test_v32_matches_transformers_on_private_brokers(served_v32):
    with serve(served_v32, *EXACT, "--page-size", 4, "--min-handoff-tokens", 2) as mesh:
        check_through_http(mesh, served_v32, TOPK)
        assert "a private NATS server" in mesh.command.log
        for process in mesh.command.family():
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert all(c.laddr.ip.endswith(LOOPBACK) for c in listening)


def test_another_v32_matches_transformers_embedded(tmp_path):
    model = add_tokenizer(write_v32(tmp_path, vocab_size=49152, **OTHER_SHAPE))
    variables = {"BATON_PAGE_SIZE": "4", "BATON_MIN_HANDOFF_TOKENS": "2", "BATON_EMBEDDED": "1"}
    with serve("--model-path", model, *EXACT, env=variables) as mesh:
        check_through_http(mesh, model, OTHER_SHAPE["index_topk"])
        launcher = psutil.Process(mesh.command.process.pid)
        assert "embedded" in mesh.command.log and len(launcher.children()) == 3  # no broker


def test_services_started_one_by_one_find_each_other(served_v32, nats_url, redis_url):
    flags = served_v32, "--nats-url", nats_url, "--redis-url", redis_url
    mesh, grpc_port = Gateway(port := free_port()), free_port()
    with ExitStack() as stack:
        gateway = Command("gateway", *flags, "--port", port, "--grpc-port", grpc_port)
        stack.enter_context(gateway).wait_for_log("HTTP on")
        assert mesh.http.get("/health").status_code == 503
        for role in ("decode", "prefill", "decode"):
            stack.enter_context(Command(role, *flags))
        wait_for(lambda: len(mesh.workers()) == 3)
        assert mesh.http.get("/health").status_code == 200

        prompt = random_prompt(256)
        for turn in range(4):
            reply = mesh.complete(prompt, headers={"x-session-id": "alice"})
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == (turn > 0)
            prompt += random_prompt(10, turn)
        assert sorted(w["kv_bytes_received"] > 0 for w in mesh.workers("decode")) == [False, True]
        assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received")
        assert redis.Redis.from_url(redis_url).dbsize() == 1

        addresses = {worker["role"].title(): worker["address"] for worker in mesh.workers()}
        for name, address in (addresses | {"Gateway": f"{LOOPBACK}:{grpc_port}"}).items():
            with grpc.insecure_channel(address) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                assert health.status == health.SERVING
                services = ProtoReflectionDescriptorDatabase(channel).get_services()
                assert f"baton.v1.{name}" in services


def test_a_reply_ends_with_its_client_and_outlives_its_only_worker(served_v32):
    with serve(served_v32, "--failover-timeout", 120) as mesh:
        body = ENDLESS | {"model": mesh.model, "stream": True}
        with mesh.http.stream("POST", "/v1/completions", json=body) as reply:
            next(lines := reply.iter_lines())
            assert mesh.total("running") == 1
        wait_for(lambda: mesh.total("pages_in_use") == 0)

        psutil.Process(mesh.workers("prefill")[0]["pid"]).kill()
        assert mesh.complete(random_prompt(300))["usage"]["completion_tokens"] == 4

        victim = psutil.Process(mesh.workers("decode")[0]["pid"])
        body |= {"max_tokens": 300, "seed": 1, "baton": {}}
        with mesh.http.stream("POST", "/v1/completions", json=body) as reply:
            first = next(lines := reply.iter_lines())
            victim.kill()
            choices = [json.loads(x[6:])["choices"][0] for x in [first, *lines] if "{" in x]
        assert choices[-1]["baton"]["failovers"] == 1
        undisturbed = mesh.http.post("/v1/completions", json=body | {"stream": False}).json()
        assert "".join(choice["text"] for choice in choices) == undisturbed["choices"][0]["text"]

        wait_for(lambda: len(mesh.workers()) == 2)  # both are restarted
        mesh.complete(random_prompt(300))
        assert mesh.total("kv_bytes_received") > 0

        family = mesh.command.family()
        mesh.command.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(alive, family)))


def test_sigterm_lets_a_stream_finish_and_a_key_guards_the_private_brokers(served_v32):
    with serve(served_v32, "--prefill-workers", 0, env={"BATON_API_KEY": "hunter2"}) as mesh:
        assert mesh.http.get("/workers").status_code == 401
        for scheme, port in re.findall(r"(nats|redis)://[\d.]+:(\d+)", mesh.command.log):
            with socket.create_connection((LOOPBACK, int(port))) as line:
                line.sendall(b"PING\r\n")
                assert b"auth" in line.recv(4096).lower(), scheme
        mesh.http.headers["authorization"] = "Bearer hunter2"
        body = ENDLESS | {"max_tokens": 300, "stream": True}
        with mesh.http.stream("POST", "/v1/completions", json=body) as reply:
            next(lines := reply.iter_lines())
            mesh.command.process.terminate()
            assert '"finish_reason":"length"' in "".join(lines)
        assert mesh.command.process.wait(60) == 0
        assert "hunter2" not in mesh.command.log


def last_words(*arguments):
    result = run_baton(*arguments)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    assert result.stderr.splitlines()[-1] == line
    return line


@pytest.mark.parametrize("command", ["serve", "decode"])
def test_a_port_in_use_ends_start_up_with_one_line(command, served_v32):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        assert f"{port}: Address already in use" in last_words(command, served_v32, "--port", port)


def test_a_fault_that_every_rank_meets_is_told_once(served_v32, tmp_path):
    weights = shutil.copytree(served_v32, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "is truncated" in last_words("serve", weights.parent, "--tp", 2, "--port", 0)
