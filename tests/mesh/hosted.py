"""A mesh whose services are processes on separate hosts."""

from contextlib import closing

from tests.support.brokers import nats_broker
from tests.support.checkpoints import RECALL
from tests.support.mesh import BATON, Command, Gateway
from tests.support.waiting import wait_for

SILENCE = "of this worker has not answered for 5 s"
PATIENCE = 60  # for a busy machine; the watchdog would take 300 s
REPLY = {"prompt": [5, 6], "max_tokens": 200, "ignore_eos": True, "seed": 1, "baton": {}}


class Mesh:
    """The test runs on the gateway's host. NATS has one of its own."""

    def __init__(self, network):
        self.network, self.front = network, network.host("front")
        with (brokers := network.host("brokers")).entered():
            self._nats = network.enter_context(nats_broker(host=brokers.address))
        network.enter_context(self.front.entered())
        self.start(self.front, "gateway", "--port", 8000, "--failover-timeout", 120)
        self.gateway = Gateway(8000, host=self.front.address)
        self.http = network.enter_context(closing(self.gateway.http))

    def start(self, host, role, *flags, program=BATON, listen=None):
        flags += "--host", listen or host.address, "--nats-url", self._nats.url, "--cpu-threads", 1
        with host.entered():
            return self.network.enter_context(Command(role, RECALL, *flags, program=program))

    def spread(self, first, *others, program=BATON):
        """The process on each machine of one decode worker. The leader runs as `program`."""
        size = 1 + len(others)
        flags = "--tp", size, "--nnodes", size, "--dist-init-addr", f"{first.address}:5000"
        followers = [
            self.start(host, "decode", *flags, "--node-rank", rank)
            for rank, host in enumerate(others, 1)
        ]
        return self.start(first, "decode", *flags, program=program), *followers

    def wait_for_workers(self, count):
        wait_for(lambda: len(self.gateway.workers()) == count, 300)

    def is_healthy(self):
        return self.http.get("/health").status_code == 200

    def reply(self, **fields):
        reply = self.http.post("/v1/completions", json=REPLY | fields)
        return reply.json()["choices"][0]


def last_words(command):
    assert command.process.wait(PATIENCE) == 1
    return command.log.splitlines()[-1]
