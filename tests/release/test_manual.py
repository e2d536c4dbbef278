"""The README's two commands in a fresh clone, and the manual's examples against what they start."""

import os

from baton_core.network import free_port
from tests.release.environments import run, running, wait_until_healthy
from tests.support.manual import PAGES, examples
from tests.support.mesh import Gateway

# These ask a server, or need none. The others start servers, or need hardware or data sets.
SHELL_EXAMPLES = ("curl ", "echo ")
OWN_TESTS = {"agents.md"}  # test_agents.py runs its examples, with the real clients


def test_make_serve_answers_the_examples(clone):
    ports = {":8000": free_port(), ":9000": free_port()}
    flags = "ARGS=--port={} --grpc-port={}".format(*ports.values())
    env = os.environ | {"PATH": f"{clone / '.venv' / 'bin'}:{os.environ['PATH']}"}

    def try_out(interpreter, example):
        for port, free in ports.items():
            example = example.replace(port, f":{free}")
        print(example, run(*interpreter, example, env=env, cwd=clone))

    with running("make", "serve", flags, cwd=clone) as make:
        wait_until_healthy(Gateway(ports[":8000"]), make)
        run("pip", "install", "anthropic", "openai", env=env)
        for page in (page for page in PAGES if page.name not in OWN_TESTS):
            for example in examples(page, "python"):
                try_out(["python", "-c"], example)
            for example in examples(page, "sh"):
                if example.startswith(SHELL_EXAMPLES):
                    try_out(["bash", "-eo", "pipefail", "-c"], example)


def test_make_test_installs_what_it_needs(clone):
    """A few of the tests that need the most. CI runs them all."""
    report = run("make", "test", "ARGS=-q tests/deploy/test_chart.py tests/core", cwd=clone)
    assert " passed" in report and "is not installed" not in report
