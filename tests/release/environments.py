"""New Python environments outside the checkout, and the `baton` that is installed in one."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from baton_core.network import free_port
from tests.support.checkpoints import RECALL
from tests.support.mesh import Gateway
from tests.support.waiting import wait_for
from tools.recall_model.task import draw_case

TORCH_INDEX = os.environ.get("TORCH_INDEX", "https://download.pytorch.org/whl/cpu")


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-8000:]}"
    return done.stdout


def new_environment(folder, *requirements):
    """Its `bin` folder. As the README advises, torch's CPU build goes in first."""
    run(sys.executable, "-m", "venv", folder)
    install = [folder / "bin" / "pip", "install", "--no-compile"]
    run(*install, "--index-url", TORCH_INDEX, "torch==2.13.0+cpu")
    run(*install, *requirements)
    return folder / "bin"


@contextmanager
def running(*command, **options):
    """Until Ctrl-C."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)


def wait_until_healthy(gateway, *processes):
    def is_healthy():
        assert all(process.poll() is None for process in processes)
        with suppress(httpx.TransportError):
            return gateway.http.get("/health").is_success

    wait_for(is_healthy, 1200)


def check_answers(gateway):
    """The trained model, with a prompt that is long enough to be handed off."""
    case = draw_case(seed=7, pairs=80)
    body = {"messages": case.messages, "tools": case.tools, "tool_choice": "required"}
    body |= {"temperature": 0, "enable_thinking": True}
    reply = gateway.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["reasoning"] == case.reasoning
    wait_for(lambda: gateway.total("kv_bytes_received"), 30)
    assert "<title>Baton</title>" in gateway.http.get("/").text
    assert "baton_output_tokens_total" in gateway.http.get("/metrics").text


def check_serves(programs):
    port = free_port()
    run(programs / "python", "-c", "import baton_kernels.cpu", cwd=programs)
    with running(programs / "baton", "serve", RECALL, f"--port={port}", cwd=programs) as process:
        wait_until_healthy(gateway := Gateway(port), process)
        check_answers(gateway)
