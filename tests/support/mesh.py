"""The `baton` command as real processes."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from baton_core.generation import Delta, TokenLogprobs
from baton_core.network import LOOPBACK, free_port
from tests.support.waiting import wait_for

BATON = [sys.executable, "-m", "baton_cli"]


def run_baton(*arguments, timeout=120, **options):
    command = [*BATON, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


class Command:
    """A running `baton ...`. Leaving the block is Ctrl-C, after which no process may remain."""

    def __init__(self, *arguments, env=None, program=BATON):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
            wait_for(lambda: not any(map(alive, family)), 10)
        finally:
            self.process.kill()
            print(self.log)  # pytest shows it if the test failed
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            return [own, *own.children(recursive=True)]
        return []

    def wait_for_log(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.log, 300)
        assert text in self.log


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def followers(worker):
    """The processes of a worker's other ranks, among its children."""
    return [each for each in worker.children() if "baton_engine.ranks.processes" in each.cmdline()]


class Gateway:
    """A client for a gateway's HTTP API."""

    def __init__(self, port, command=None, host=LOOPBACK):
        self.url = f"http://{host}:{port}"
        self.command = command
        self.http = httpx.Client(base_url=self.url, timeout=300)

    def workers(self, role=None):
        with suppress(httpx.TransportError):
            return [w for w in self.http.get("/workers").json() if role in (None, w["role"])]
        return []

    def total(self, field):
        return sum(worker[field] for worker in self.workers())

    @property
    def model(self):
        return self.http.get("/v1/models").json()["data"][0]["id"]

    def complete(self, prompt, max_tokens=4, headers=None, **fields):
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        reply = self.http.post("/v1/completions", json=body | fields, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def score(self, prompt, max_tokens=4, echo=True, **fields):
        """A completion of token ids with its log-probabilities, as `Oracle.check` takes it."""
        options = {"logprobs": 1, "ignore_eos": True, "return_tokens_as_token_ids": True}
        reply = self.complete(prompt, max_tokens, echo=echo, **options, **fields)
        logprobs = reply["choices"][0]["logprobs"]
        entries = [TokenLogprobs(value, [], []) for value in logprobs["token_logprobs"]]
        return Delta(
            tokens=[
                int(token.removeprefix("token_id:")) for token in logprobs["tokens"][-max_tokens:]
            ],
            logprobs=entries[-max_tokens:],
            prompt_logprobs=entries[1:-max_tokens],
            cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )


@contextmanager
def serve(*arguments, env=None):
    """`baton serve` on a free port, once all its workers are up."""
    port = free_port()
    with Command("serve", *arguments, "--port", port, env=env) as command:
        command.wait_for_log("baton: serving")
        gateway = Gateway(port, command)
        with gateway.http:
            yield gateway
