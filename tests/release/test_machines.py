"""The rarer ways in which a worker loses one of its machines."""

import pytest

from tests.mesh.hosted import PATIENCE, SILENCE, Mesh, last_words
from tests.support.hosts import Network
from tests.support.waiting import wait_for


@pytest.fixture
def mesh():
    with Network() as network:
        yield Mesh(network)


def test_a_partition_between_two_followers_ends_the_worker(mesh):
    machines = [mesh.network.host(f"machine{rank}") for rank in range(4)]
    commands = mesh.spread(*machines)
    mesh.wait_for_workers(1)
    with mesh.network.partition(machines[1], machines[3]):  # both still reach the leader
        wait_for(lambda: not mesh.is_healthy(), PATIENCE)
        assert any(SILENCE in words for words in list(map(last_words, commands)))


@pytest.mark.parametrize(("fault", "cause"), [("suspend", SILENCE), ("kill", "is gone")])
def test_a_machine_whose_processes_all_stop_ends_the_worker(mesh, fault, cause):
    leader, follower = mesh.spread(mesh.network.host("first"), mesh.network.host("second"))
    mesh.wait_for_workers(1)
    for process in reversed(family := follower.family()):
        getattr(process, fault)()
    try:
        assert cause in last_words(leader) and not mesh.is_healthy()
    finally:
        family[0].kill()
