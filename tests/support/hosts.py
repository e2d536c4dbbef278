"""Hosts on one switch, as network namespaces without names. They share nothing with this machine's
own network, and vanish with the last process in them."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.programs import program

_LIBC = ctypes.CDLL(None, use_errno=True)  # Python 3.11 has no os.setns
_CLONE_NEWNET = 0x40000000
_NOBODY = "10.0.0.250"


def _open_current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _returning():
    """On leaving, this thread goes back to the namespace that it is in now."""
    home = _open_current()
    try:
        yield
    finally:
        _LIBC.setns(home, _CLONE_NEWNET)
        os.close(home)


class Host:
    def __init__(self, name, address=None):
        self.name, self.address = name, address
        with _returning():
            if _LIBC.unshare(_CLONE_NEWNET):
                pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
            self.namespace = _open_current()
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are the host's."""
        with _returning():
            assert _LIBC.setns(self.namespace, _CLONE_NEWNET) == 0
            yield

    def ip(self, *commands):
        with self.entered():
            script = "\n".join(commands)
            subprocess.run([program("ip"), "-batch", "-"], input=script, text=True, check=True)

    @contextmanager
    def firewall(self, peer, *open_ports):
        """Silently drops what this host sends to the peer, except from or to those TCP ports."""
        rules = [f"pref 20 to {peer.address} lookup 7"]
        for port in open_ports:
            rules += [f"pref 10 ipproto tcp {end} {port} lookup main" for end in ("sport", "dport")]
        self.ip(
            f"neighbour replace {_NOBODY} lladdr 02:00:00:00:00:99 dev eth0",
            f"route replace default via {_NOBODY} table 7",
            *(f"rule add {rule}" for rule in rules),
        )
        yield
        self.ip(*(f"rule delete {rule}" for rule in rules))


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._switch = Host("switch")
        self._switch.ip("link add switch up type bridge")
        self._hosts = 0
        self.callback(os.close, self._switch.namespace)

    def host(self, name):
        self._hosts += 1
        host = Host(name, f"10.0.0.{self._hosts}")
        self.callback(os.close, host.namespace)
        path = f"/proc/{os.getpid()}/fd/{host.namespace}"
        self._switch.ip(f"link add {name} up master switch type veth peer name eth0 netns {path}")
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    @contextmanager
    def partition(self, *hosts):
        """The switch silently drops every packet among these hosts, and passes all others."""
        isolate = "link set {} type bridge_slave isolated {}".format
        self._switch.ip(*(isolate(host.name, "on") for host in hosts))
        yield
        self._switch.ip(*(isolate(host.name, "off") for host in hosts))
