"""Real NATS and Redis servers on loopback, as pytest fixtures."""

import socket
import subprocess
import time

import pytest

from baton_cli.brokers import find_broker
from baton_core.network import LOOPBACK, free_port


class Broker:
    """A server process that a test may stop and start again on the same port."""

    def __init__(self, scheme, *arguments):
        if (path := find_broker(scheme)) is None:
            pytest.skip(f"{scheme}-server is not installed")
        self.port = free_port()
        self.url = f"{scheme}://{LOOPBACK}:{self.port}"
        self._command = [path, *arguments, "--port", str(self.port)]

    def start(self):
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while self._process.poll() is None:
            try:
                socket.create_connection((LOOPBACK, self.port)).close()
                return
            except ConnectionRefusedError:
                time.sleep(0.01)
        raise RuntimeError(f"{self._command} exited with status {self._process.returncode}")

    def stop(self):
        self._process.kill()
        self._process.wait()


def _running(broker):
    broker.start()
    yield broker
    broker.stop()


@pytest.fixture
def nats_server():
    yield from _running(Broker("nats", "--addr", LOOPBACK))


@pytest.fixture
def redis_server():
    yield from _running(Broker("redis", "--bind", LOOPBACK, "--save", ""))


@pytest.fixture
def nats_url(nats_server):
    return nats_server.url


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
