"""A mesh whose services are on separate hosts, and what happens when packets between them drop."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.mesh.hosted import PATIENCE, REPLY, SILENCE, Mesh, last_words
from tests.support.checkpoints import random_prompt
from tests.support.hosts import Network
from tests.support.mesh import run_baton
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SLOW_STEPS = Path(__file__).with_name("slow_steps.py")


@pytest.fixture
def mesh():
    with Network() as network:
        yield Mesh(network)


def test_pages_cross_hosts_and_a_worker_that_is_heard_but_cut_off_gets_no_request(mesh):
    prefill, decode = mesh.network.host("prefill"), mesh.network.host("decode")
    mesh.start(prefill, "prefill")
    mesh.start(decode, "decode")
    mesh.wait_for_workers(2)
    prompt = random_prompt(300)
    local = mesh.reply(prompt=prompt, max_tokens=8, baton={"handoff": False, "prefix_cache": False})
    handed_off = mesh.reply(prompt=prompt, max_tokens=8)
    assert handed_off["baton"]["handed_off_tokens"] == 299 and handed_off["text"] == local["text"]

    def is_unrouted():
        return mesh.http.get("/v1/models").json()["data"][0]["max_model_len"] is None

    with mesh.network.partition(mesh.front, decode):  # its heartbeats still come, through NATS
        wait_for(is_unrouted, PATIENCE)
        for _ in range(25):  # over two heartbeats
            assert "No decode worker" in mesh.http.post("/v1/completions", json=REPLY).text
            time.sleep(0.1)
        assert not mesh.is_healthy()
    wait_for(mesh.is_healthy, PATIENCE)
    assert mesh.reply(prompt=prompt, max_tokens=8)["text"] == local["text"]


def test_a_long_step_is_waited_for_but_a_partition_in_mid_step_moves_the_reply(mesh, tmp_path):
    machines, order = [mesh.network.host(name) for name in ("first", "second")], tmp_path / "order"
    leader, follower = mesh.spread(*machines, program=[sys.executable, SLOW_STEPS, order])
    mesh.wait_for_workers(1)
    order.write_text("7")
    with mesh.http.stream("POST", "/v1/completions", json=REPLY | {"stream": True}) as reply:
        first = next(lines := reply.iter_lines())
        assert not order.exists() and leader.process.poll() is follower.process.poll() is None
        with mesh.network.partition(*machines):
            cut = time.monotonic()
            mesh.start(mesh.network.host("spare"), "decode")
            events = [first, *lines]
            print(f"the reply ended {time.monotonic() - cut:.1f} s after the partition")
            assert f"machine 1 {SILENCE}" in last_words(leader)
            assert f"machine 0 {SILENCE}" in last_words(follower)
    choices = [json.loads(event[6:])["choices"][0] for event in events if "{" in event]
    assert "".join(choice["text"] for choice in choices) == mesh.reply()["text"]
    assert choices[-1]["baton"]["failovers"] == 1 and mesh.is_healthy()


@pytest.mark.release
def test_health_and_status_tell_of_an_idle_workers_partition(mesh):
    machines = [mesh.network.host(name) for name in ("first", "second")]
    leader, follower = mesh.spread(*machines)
    mesh.wait_for_workers(1)
    assert mesh.is_healthy()
    with mesh.network.partition(*machines):
        cut = time.monotonic()
        wait_for(lambda: not mesh.is_healthy(), PATIENCE)
        print(f"/health failed {time.monotonic() - cut:.1f} s after the partition")
        status = run_baton("status", "--url", mesh.gateway.url)
        assert status.returncode == 1 and "not serving" in status.stdout
        assert not mesh.gateway.workers()
        assert SILENCE in last_words(leader) and SILENCE in last_words(follower)
