"""The last release and this tree in one mesh, as in a rolling upgrade."""

import itertools
import json
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest

from baton_core.network import LOOPBACK, free_port
from tests.mesh.chaos import SCHEMA
from tests.release.environments import run, wait_until_healthy
from tests.support.checkpoints import RECALL
from tests.support.mesh import Command, Gateway
from tests.support.waiting import wait_for
from tools.recall_model.task import draw_case

RELEASE = "aec0ead"
FLAGS = "--speculative-algorithm", "EAGLE", "--cpu-threads", 1, "--min-handoff-tokens", 32
SIDES = "released", "new"
CASE = draw_case(0, thinking=True)
SEEDED = {"seed": 7, "temperature": 2, "return_token_ids": True, "baton": {"prefix_cache": False}}
TEXT = SEEDED | {"prompt": CASE.prompt, "ignore_eos": True, "frequency_penalty": 1}
JSON = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
BODIES = [
    TEXT | {"max_tokens": 48, "echo": True, "logprobs": 1},
    SEEDED | {"messages": CASE.messages, "response_format": JSON, "max_tokens": 48},
    SEEDED | {"messages": CASE.messages, "tools": CASE.tools, "temperature": 0, "max_tokens": 48},
]


@pytest.fixture(scope="module")
def start(clone, tmp_path_factory):
    """Starts a service of either side."""
    target = tmp_path_factory.mktemp("released")
    source = f"git+file://{clone}@{RELEASE}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source)

    def command(side, role, port, *flags):
        env = {"PYTHONPATH": str(target)} if side == "released" else None
        return Command(role, RECALL, *FLAGS, "--port", port, *flags, env=env)

    return command


@contextmanager
def gateway_for(start, side, *worker_ports):
    addresses = ",".join(f"{LOOPBACK}:{port}" for port in worker_ports)
    flags = "--worker-addresses", addresses, "--failover-timeout", 120
    with start(side, "gateway", port := free_port(), *flags) as command:
        wait_until_healthy(gateway := Gateway(port), command.process)
        with closing(gateway.http):
            yield gateway


def ask(gateway, body):
    reply = gateway.http.post(f"/v1/{'chat/' * ('messages' in body)}completions", json=body)
    (choice,) = reply.raise_for_status().json()["choices"]
    assert choice["baton"]["handed_off_tokens"] > 0
    logprobs = choice.get("logprobs") or {}
    return choice["token_ids"], choice["finish_reason"], logprobs.get("token_logprobs")


def test_every_mix_of_gateway_prefill_and_decode_hands_off_and_gives_the_same_replies(start):
    ports = {each: free_port() for each in itertools.product(SIDES, ["prefill", "decode"])}
    replies = []
    with ExitStack() as stack:
        for (side, role), port in ports.items():
            stack.enter_context(start(side, role, port))
        for front, prefill, decode in itertools.product(SIDES, repeat=3):
            with gateway_for(
                start, front, ports[prefill, "prefill"], ports[decode, "decode"]
            ) as mesh:
                wait_for(lambda: len(mesh.workers()) == 2)
                if front == "new":  # only new workers have this field
                    for side, role in [(prefill, "prefill"), (decode, "decode")]:
                        assert bool(mesh.workers(role)[0]["weights_digest"]) == (side == "new")
                replies.append([ask(mesh, body) for body in BODIES])
    assert replies == [replies[0]] * 8


@pytest.mark.parametrize("front", SIDES)
@pytest.mark.parametrize(("leaving", "heir"), list(itertools.permutations(SIDES)))
def test_a_reply_moves_between_releases(start, front, leaving, heir):
    body, ports = TEXT | {"max_tokens": 900}, [free_port(), free_port()]
    with ExitStack() as stack:
        first = stack.enter_context(start(leaving, "decode", ports[0]))
        mesh = stack.enter_context(gateway_for(start, front, *ports))
        (whole,) = mesh.http.post("/v1/completions", json=body).json()["choices"]
        with mesh.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            events = [next(lines := reply.iter_lines())]
            first.process.kill()
            stack.enter_context(start(heir, "decode", ports[1]))
            events += lines
    choices = [json.loads(event[6:])["choices"][0] for event in events if "{" in event]
    assert [token for choice in choices for token in choice["token_ids"]] == whole["token_ids"]
    assert choices[-1]["baton"]["failovers"] == 1
