"""The hand-off between two hosts, through a partition and through firewalls."""

import sys
import time
from itertools import count

import psutil
import pytest

from baton_core.errors import StartupError
from baton_core.settings import Settings
from tests.mesh.hosted import PATIENCE, Mesh
from tests.support.checkpoints import random_prompt
from tests.support.hosts import Network
from tests.support.waiting import wait_for

DEBIAN_NAME = "127.0.1.1"  # as a host name, this resolves as a Debian host's own name does
ON_DEBIAN = [
    sys.executable,
    "-c",
    "import ctypes, socket; from baton_cli.main import main\n"
    "assert ctypes.CDLL(None).unshare(0x04000000) == 0  # CLONE_NEWUTS\n"
    f"socket.sethostname({DEBIAN_NAME!r}); main()",
]
PREFILL_PORT, BOOTSTRAP_PORT = 7000, 7001


@pytest.mark.slow
def test_only_the_first_request_waits_and_the_hand_off_comes_back_by_itself():
    with Network() as network:
        mesh, seeds = Mesh(network), count()
        prefill, decode = network.host("prefill"), network.host("decode")
        debian = {"program": ON_DEBIAN, "listen": "0.0.0.0"}
        commands = [
            mesh.start(prefill, "prefill", "--port", PREFILL_PORT, **debian),
            mesh.start(
                decode, "decode", "--disaggregation-bootstrap-port", BOOTSTRAP_PORT, **debian
            ),
        ]
        mesh.wait_for_workers(2)

        def is_handed_off():
            reply = mesh.reply(prompt=random_prompt(300, next(seeds)), max_tokens=2)
            return reply["baton"]["handed_off_tokens"] == 299

        def decode_status():
            return mesh.gateway.workers("decode")[0]

        def link_threads():
            processes = [psutil.Process(command.process.pid) for command in commands]
            return sum(process.num_threads() for process in processes)

        assert is_handed_off()
        with_a_link = link_threads()
        faults = {
            "partition": network.partition(prefill, decode),
            "firewall on the bootstrap port": decode.firewall(prefill, PREFILL_PORT),
            "firewall on the ranks' ports": decode.firewall(prefill, PREFILL_PORT, BOOTSTRAP_PORT),
        }
        for failures, (name, fault) in enumerate(faults.items(), 1):
            wait_for(lambda: link_threads() < with_a_link, PATIENCE)  # the idle link has closed
            with fault:
                seconds = []
                for _ in range(6):
                    started = time.monotonic()
                    assert not is_handed_off()
                    seconds.append(round(time.monotonic() - started, 2))
                status = decode_status()
                print(name, seconds, status["refused_peers"])
                assert status["handoff_failures"] == failures  # no other request tried
                assert list(status["refused_peers"]) == [mesh.gateway.workers("prefill")[0]["id"]]
            wait_for(is_handed_off, PATIENCE)
            assert not decode_status()["refused_peers"]
        wait_for(lambda: link_threads() < with_a_link, PATIENCE)


def test_a_wildcard_host_advertises_an_address_that_others_can_reach_or_refuses(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: DEBIAN_NAME)
    settings = Settings.load(host="0.0.0.0")
    with Network() as network:
        host = network.host("worker")
        with host.entered():
            assert settings.peer_host == host.address
            host.ip("address add 10.9.0.7/24 dev eth0")
            with pytest.raises(StartupError, match=f"--advertise-host one of {host.address}, 10.9"):
                _ = settings.peer_host
            host.ip("route add default via 10.9.0.1")
            assert settings.peer_host == "10.9.0.7"
    with pytest.raises(StartupError, match="resolves to a loopback address"):
        _ = settings.changed(advertise_host="127.1").peer_host  # a name, to `ipaddress`
