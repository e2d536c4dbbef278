"""A pair whose other end is late or gone fails by itself. gloo would crash the whole rank."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from baton_core.network import LOOPBACK, join_address
from baton_engine.distributed.process_groups import Interface, host_store
from baton_engine.handoff import rendezvous
from baton_engine.handoff.rendezvous import connect_pair, reach_store
from tests.support.waiting import wait_for

PATIENCE = timedelta(seconds=30)


@pytest.fixture
def host():
    return host_store(LOOPBACK)


def client_of(host):
    return reach_store(join_address(LOOPBACK, host.port), PATIENCE)


class Interrupted:
    """A store's client that is held up between its wait for a key and its read."""

    def __init__(self, store, before_read):
        self._store = store
        self._before_read = before_read

    def __getattr__(self, name):
        return getattr(self._store, name)

    def get(self, key):
        self._before_read(key)
        return self._store.get(key)


def test_a_key_that_is_deleted_during_a_read_comes_back_empty(host):
    client, done = client_of(host), threading.Event()

    def set_and_delete():
        while not done.is_set():
            host.set("key", "value")
            host.delete_key("key")

    with ThreadPoolExecutor() as pool:
        pool.submit(set_and_delete)
        try:
            wait_for(lambda: client.get("key") == b"")
        finally:
            done.set()


def test_an_address_that_is_deleted_during_its_read_fails_the_pair(host):
    stores = [Interrupted(client_of(host), lambda key: host.set(key, "")) for _ in range(2)]
    interface = Interface(LOOPBACK)
    with ThreadPoolExecutor() as pool:
        ends = [pool.submit(connect_pair, stores[side], "0>0", side, interface) for side in (0, 1)]
    assert all("the link was closed" in str(end.exception()) for end in ends)


def test_an_end_may_connect_long_after_the_other_has_given_up(host, monkeypatch):
    """gloo chooses by their ports which end listens, so each is late in one of the pairs."""
    monkeypatch.setattr(rendezvous, "CONNECT_DEADLINE", timedelta(seconds=1))
    interfaces = [Interface(LOOPBACK) for _ in range(2)]
    thaw = threading.Event()

    def connect(late, side):
        store = Interrupted(client_of(host), lambda key: side == late and thaw.wait(60))
        return connect_pair(store, f"late {late}", side, interfaces[side])

    def connecting():
        return [thread for thread in threading.enumerate() if thread.name.startswith("late ")]

    with ThreadPoolExecutor(4) as pool:
        ends = [pool.submit(connect, late, side) for late in (0, 1) for side in (0, 1)]
    assert sum("timed out" in str(end.exception()) for end in ends) == 3  # one has a connection
    time.sleep(3.5)  # for gloo to give up too, if it had been given that deadline
    assert len(connecting()) == 3
    thaw.set()
    wait_for(lambda: not connecting(), 20)
