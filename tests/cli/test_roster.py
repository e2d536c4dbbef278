"""The launchers of several nodes, meeting over gRPC on loopback."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest

from baton_cli.placement import listen_addresses
from baton_cli.roster import open_roster
from baton_cli.supervision import Supervised
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.settings import Settings
from baton_core.tasks import first_of
from tests.support.waiting import eventually


@pytest.fixture
def first():
    return Settings.load(nnodes=2, dist_init_addr=f"{LOOPBACK}:{free_port()}", mesh_secret="hush")


async def launch(settings, stack):
    roster = await open_roster(settings, stack)
    roster.announce(listen_addresses(settings, roster.addresses))
    return roster


async def test_either_launcher_may_start_again_and_the_other_nodes_ports_stay(first):
    second = first.changed(node_rank=1)
    async with AsyncExitStack() as stack:
        early = asyncio.create_task(launch(second, stack))
        async with AsyncExitStack() as first_life:
            host = await launch(first, first_life)
            await first_of((await early).keep_current(), host.until_complete())
            prefill = host.addresses[0]
            member = await launch(second, stack)
            assert member.addresses == host.addresses and len(host.addresses) == 2
        host = await launch(first, stack)
        await first_of(member.keep_current(), host.until_complete())
        assert host.addresses[0] == prefill


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mesh_secret": "other"}, "mesh secret is missing or wrong"),
        ({"tp_size": 2}, r"differently \(prefill × 1 on node 1; decode × 1 on node 0\)"),
    ],
)
async def test_a_node_with_other_flags_is_refused(first, changes, cause):
    async with AsyncExitStack() as stack:
        host = await launch(first, stack)
        with pytest.raises(StartupError, match=cause):
            await launch(first.changed(node_rank=1, **changes), stack)
        assert list(host.addresses) == [1]


async def test_a_service_restarts_only_for_a_new_environment(tmp_path):
    seen = tmp_path / "seen"
    seen.touch()
    script = (
        "import os, sys, time; "
        "print(os.environ['PEER'], file=open(sys.argv[1], 'a'), flush=True); time.sleep(60)"
    )
    service = Supervised("gateway", [sys.executable, "-IS", "-c", script, str(seen)], {"PEER": "a"})

    async def move():
        await eventually(seen.read_text)
        await service.reconfigure({"PEER": "a"}, drain_seconds=1)
        await service.reconfigure({"PEER": "b"}, drain_seconds=1)
        await eventually(lambda: "b" in seen.read_text())

    try:
        await first_of(service.fail_if_it_ends(), move())
    finally:
        await service.stop()
    assert seen.read_text().split() == ["a", "b"]
