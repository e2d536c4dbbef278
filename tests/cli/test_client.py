"""What verify, eval, bench and chat have in common."""

import os
import subprocess
import sys

import pytest
from aiohttp import web

from baton_cli.client.chance import sign_test
from baton_cli.client.reply import Position, Reply
from baton_core.network import LOOPBACK, listen
from tests.cli.foreign import error, events
from tests.support.served import baton

COMMANDS = {
    "verify": ["verify"],
    "eval": ["eval", "recall", "--lines", 3, "--limit", 1],
    "bench": ["bench", "--requests", 1],
    "chat": ["chat"],
}
each_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_command
def test_an_unreachable_server_takes_one_line(command):
    with listen(LOOPBACK, 0) as closed:
        url = f"http://{LOOPBACK}:{closed.getsockname()[1]}"
    ran = baton(*command, "--url", url)
    assert (ran.status, ran.out) == (1, "")
    assert ran.err == f"baton: error: cannot reach {url}: Connection refused\n"


@each_command
def test_the_key_comes_from_a_flag_or_a_variable(command, foreign):
    foreign.key = "sesame"
    refused = baton(*command, "--url", foreign.url, "--api-key", "barley")
    assert refused.status == 1 and "401" in refused.err and "--api-key" in refused.err
    assert "barley" not in refused.err
    ask = [*command, "--url", f"{foreign.url}/v1/"]
    assert baton(*ask, "--api-key", "sesame", stdin="Hi\n").status == 0
    assert baton(*ask, env={"BATON_API_KEY": "sesame another"}, stdin="Hi\n").status == 0


def test_none_imports_torch(foreign):
    program = f"""
import sys
from baton_cli.main import app
for command in {[list(map(str, command)) for command in COMMANDS.values()]}:
    assert not app([*command, "--url", "{foreign.url}"], standalone_mode=False), command
assert not {{"torch", "transformers", "matplotlib", "pyarrow"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], input=b"Hi\n", check=True, timeout=120)


def test_every_command_works_in_an_ascii_locale(foreign):
    program = f"""
import sys
from contextlib import suppress
from baton_cli.main import main
for command in {[list(map(str, command)) for command in COMMANDS.values()]}:
    sys.argv[1:] = [*command, "--url", "{foreign.url}"]
    with suppress(SystemExit):
        main()
"""
    foreign.say = lambda _: "± é"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program]
    ran = subprocess.run(command, input="Zoë\n".encode(), env=env, capture_output=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    for spelled in ("-> The reply holds no number", "TTFT <= 2000", r"+/- \xe9"):
        assert spelled in ran.stdout.decode("ascii")
    assert foreign.bodies[-1]["messages"][-1]["content"] == "Zoë"


def test_a_busy_server_is_asked_again(foreign):
    busy = [error(429, "Full.", **{"Retry-After": "0"}) for _ in range(2)]
    foreign.say = lambda _: busy.pop() if busy else "At last."
    assert baton("chat", "--url", foreign.url, stdin="Hi\n").out.startswith("At last.\n")


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (lambda: error(500, "Out of\nmemory \x1b[2J"), "answered 500: Out of memory [2J"),
        (lambda: web.Response(text="<html>Sign in</html>"), "does not answer as OpenAI's API"),
        (lambda: events({"choices": [{"delta": {"content": "I"}}]}), "without a finish reason"),
        (lambda: events({"error": {"message": "Worker lost."}}), "failed: Worker lost."),
    ],
)
def test_a_failed_request_takes_one_line(foreign, response, message):
    foreign.say = lambda _: response()
    ran = baton("chat", "--url", foreign.url, stdin="Hi\n")
    assert ran.status == 1 and message in ran.err and ran.err.count("\n") == 1


def test_log_probabilities_are_read_in_both_shapes():
    alternatives = {"b": -2, "c": None}
    listed = [{"token": token, "logprob": value} for token, value in alternatives.items()]
    for logprobs in (
        {"content": [{"token": "a", "logprob": -1, "top_logprobs": listed}]},
        {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [alternatives]},
    ):
        (reply := Reply()).add({"choices": [{"logprobs": logprobs}]})
        assert reply.positions == [Position("a", {"a": -1, "b": -2})]


def test_the_sign_test_gives_the_binomial_tails():
    assert sign_test([1] * 6 + [0] * 50) == 2 / 2**6
    assert sign_test([1] * 2 + [-0.5] * 8) == 2 * (1 + 10 + 45) / 2**10
    assert sign_test([1, -1]) == sign_test([0, 0]) == 1
