"""Real NATS and Redis servers on loopback, as pytest fixtures."""

import socket
import subprocess
from contextlib import suppress

import pytest

from baton_cli.brokers import find_broker
from baton_core.network import LOOPBACK, free_port
from tests.support.waiting import wait_for


class Broker:
    """A server process that a test may stop and start again on the same port."""

    def __init__(self, scheme, *arguments, host=LOOPBACK):
        if (path := find_broker(scheme)) is None:
            pytest.skip(f"{scheme}-server is not installed")
        self.host = host
        self.port = free_port(host)
        self.address = f"{host}:{self.port}"
        self.url = f"{scheme}://{self.address}"
        self._command = [path, *arguments, "--port", str(self.port)]

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(lambda: self.process.poll() is not None or self._is_listening())
        if self.process.returncode is not None:
            raise RuntimeError(f"{self._command} exited with status {self.process.returncode}")

    def _is_listening(self):
        with suppress(ConnectionRefusedError), socket.create_connection((self.host, self.port)):
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


def nats_broker(*arguments, host=LOOPBACK):
    return Broker("nats", "--addr", host, *arguments, host=host)


def redis_broker(*arguments):
    return Broker("redis", "--bind", LOOPBACK, "--save", "", *arguments)


@pytest.fixture
def nats_server():
    with nats_broker() as broker:
        yield broker


@pytest.fixture
def redis_server():
    with redis_broker() as broker:
        yield broker


@pytest.fixture
def nats_url(nats_server):
    return nats_server.url


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
