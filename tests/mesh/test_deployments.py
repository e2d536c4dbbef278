"""Two SGLang deployments of V3.2, with their own flags, on ranks that are processes."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton_core.network import LOOPBACK, free_port
from tests.support.checkpoints import RECALL, TOPK, random_prompt
from tests.support.deployments import DEPLOYMENTS, flags_of
from tests.support.mesh import Command, Gateway, alive, followers, serve
from tests.support.oracle import oracle
from tests.support.waiting import wait_for
from tools.recall_model.task import draw_case

pytestmark = pytest.mark.slow

EXACT = shlex.split("--dtype float32 --kv-cache-dtype auto")


def check_batch(mesh, model):
    prompts = [random_prompt(length) for length in (1, 3, TOPK + 1, 300)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(mesh.score, prompts))
    print(f"worst error: {max(map(oracle(model).check, prompts, replies)):.1e}")


@pytest.mark.parametrize(("width", "prefill_workers"), [(2, 1), (4, 0)])
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_logprobs_are_those_of_transformers(name, width, prefill_workers, served_v32, tmp_path):
    flags = flags_of(name, served_v32, tmp_path, width)
    flags += ["--collectives", "fast"] if name == "cp" else ["--ep-num-redundant-experts", 4]
    with serve(*flags, *EXACT, "--prefill-workers", prefill_workers) as mesh:
        check_batch(mesh, served_v32)
        first = mesh.workers("prefill" if prefill_workers else "decode")[0]
        assert (first["ranks"], first[f"{name}_size"]) == (width, width)
        assert mesh.total("draft_tokens") > 0
        assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received")
        assert (mesh.total("kv_bytes_sent") > 0) == bool(prefill_workers)
        assert "needs 4 device(s)" in mesh.command.log
        assert mesh.command.log.count("--trust-remote-code has no effect") == 1


def test_a_worker_spread_over_two_machines(served_v32):
    meeting_point, port = f"{LOOPBACK}:{free_port()}", free_port()
    flags = [served_v32, *EXACT, "--tp", 2, "--nnodes", 2, "--dist-init-addr", meeting_point]
    flags += ["--prefill-workers", 0, "--port", port]
    with Command("serve", *flags, "--node-rank", 1) as second, Command("serve", *flags) as first:
        first.wait_for_log("baton: serving")
        mesh = Gateway(port)
        assert not followers(psutil.Process(mesh.workers()[0]["pid"]))
        check_batch(mesh, served_v32)

        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(mesh.complete, [5], 300, ignore_eos=True)
            wait_for(lambda: mesh.total("running"))
            second.process.terminate()
            assert reply.result()["usage"]["completion_tokens"] == 300
        assert second.process.wait(20) == 0 and "decode: draining" in first.log


@pytest.mark.parametrize(
    ("fault", "reason"), [("kill", "rank 1: killed by SIGKILL"), ("suspend", "rank 1 is frozen")]
)
def test_a_lost_rank_takes_its_worker_down_with_the_reason(fault, reason, served_v32):
    with Command("decode", served_v32, "--tp", 2, "--watchdog-timeout", 3) as worker:
        worker.wait_for_log("ready")
        [follower] = followers(psutil.Process(worker.process.pid))
        getattr(follower, fault)()
        assert worker.process.wait(60) == 1
        assert reason in worker.log.splitlines()[-1]
        wait_for(lambda: not alive(follower))


@pytest.mark.parametrize("name", [pytest.param("dp", marks=pytest.mark.release), "cp"])
def test_the_trained_model_recalls(name, tmp_path):
    cases = [draw_case(seed, with_tools=False, pairs=64 + seed % 16) for seed in range(1000, 1040)]
    with serve(*flags_of(name, RECALL, tmp_path, width=2)) as mesh:

        def recalls(case):
            body = {"model": str(RECALL), "messages": case.messages, "temperature": 0}
            body |= {"max_tokens": 40, "chat_template_kwargs": {"thinking": True}}
            reply = mesh.http.post("/v1/chat/completions", json=body).json()
            return reply["choices"][0]["message"]["reasoning_content"] == case.reasoning

        with ThreadPoolExecutor(20) as pool:
            right = sum(pool.map(recalls, cases))
        acceptance = 1 + mesh.total("accepted_tokens") / mesh.total("verify_steps")
        assert mesh.total("kv_bytes_received") > 0
    print(f"recalled {right} of {len(cases)}; acceptance length {acceptance:.2f}")
    assert right >= 0.95 * len(cases) and acceptance >= 2.5
