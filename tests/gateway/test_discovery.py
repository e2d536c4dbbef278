import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import nats
import pytest

from baton_core import bus
from baton_core.access import Trust
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.settings import Settings
from baton_gateway.routing import discovery
from baton_gateway.routing.discovery import discover
from tests.gateway.harness import ScriptedWorker, running
from tests.support.waiting import eventually


class Mesh:
    """A discovery, and a way to bring up a worker that it should find."""

    def __init__(self, nats_url, **flags):
        self._nats_url = nats_url
        self._port = free_port()
        self._flags = flags
        settings = Settings.load(
            nats_url=nats_url, worker_addresses=f"{LOOPBACK}:{self._port}", **flags
        )
        self.discovery = discover(settings, Trust())

    def statuses(self):
        return [state.status for state in self.discovery.workers.values()]

    def ids(self):
        return list(self.discovery.workers)

    @asynccontextmanager
    async def worker(self, worker):
        async with AsyncExitStack() as stack:
            await worker.start(self._port)
            stack.push_async_callback(worker.stop)
            if self._nats_url:
                announcing = worker.announce(self._nats_url, **self._flags)
                await stack.enter_async_context(running(announcing))
            await eventually(lambda: self.ids() == [worker.status.id])
            yield worker


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(discovery, "HEARTBEAT_SECONDS", 0.15)


@pytest.fixture(params=["nats", "static"])
async def mesh(request):
    mesh = Mesh(request.getfixturevalue("nats_url") if request.param == "nats" else None)
    await mesh.discovery.start()
    yield mesh
    await mesh.discovery.close()


nats_only = pytest.mark.parametrize("mesh", ["nats"], indirect=True)


async def test_heartbeats_keep_a_workers_load_current(mesh):
    async with mesh.worker(ScriptedWorker("a")) as worker:
        worker.status.running = 7
        await eventually(lambda: mesh.statuses() == [worker.status])


async def test_a_worker_that_leaves_is_dropped_and_its_successor_found(mesh):
    for name in ("first", "second"):
        async with mesh.worker(ScriptedWorker(name)):
            assert mesh.ids() == [name]
        await eventually(lambda: mesh.ids() == [])


async def test_a_silent_worker_is_dropped_and_returns_with_its_next_heartbeat(mesh):
    class Frozen(ScriptedWorker):
        thawed = asyncio.Event()

        async def heartbeats(self):
            async for status in super().heartbeats():
                await self.thawed.wait()
                yield status

    Frozen.thawed.set()
    async with mesh.worker(Frozen("a")):
        Frozen.thawed.clear()
        await eventually(lambda: mesh.ids() == [])
        Frozen.thawed.set()
        await eventually(lambda: mesh.ids() == ["a"])


@nats_only
async def test_while_nats_is_down_workers_are_watched_directly(mesh, nats_server):
    async with mesh.worker(ScriptedWorker("a")) as worker:
        state = mesh.discovery.workers["a"]
        nats_server.stop()
        worker.status.running = 7
        await eventually(lambda: mesh.statuses() == [worker.status])
        assert mesh.discovery.workers["a"] is state  # never dropped
    await eventually(lambda: mesh.ids() == [])


@nats_only
async def test_both_ends_outlive_a_restart_of_nats_and_a_stray_message(mesh, nats_server):
    async with mesh.worker(ScriptedWorker("a")) as worker:
        stranger = await nats.connect(nats_server.url)
        await stranger.publish("baton.default.workers.heartbeat", b"\xff\xff")
        await stranger.drain()
        await worker.stop()  # so that news can come by NATS alone
        nats_server.stop()
        nats_server.start()
        worker.status.running = 7
        await eventually(lambda: mesh.statuses() == [worker.status])


@nats_only
async def test_meshes_with_different_names_do_not_meet(mesh, nats_url):
    other = Mesh(nats_url, mesh_name="other")
    await other.discovery.start()
    async with mesh.worker(ScriptedWorker("a")), other.worker(ScriptedWorker("b")):
        assert (mesh.ids(), other.ids()) == (["a"], ["b"])
    await other.discovery.close()


async def test_an_unreachable_nats_ends_start_up_without_showing_the_password(monkeypatch):
    monkeypatch.setattr(bus, "_CONNECT_SECONDS", 0.1)
    with pytest.raises(StartupError, match="cannot reach NATS") as refused:
        await Mesh(f"nats://me:secret@{LOOPBACK}:{free_port()}").discovery.start()
    assert "secret" not in str(refused.value)


async def test_connecting_can_be_cancelled_at_any_moment(nats_url):
    """Or a worker that gets SIGTERM as it starts would never stop."""
    for turns in range(1, 20):
        opening = asyncio.create_task(bus.Bus(Settings.load(nats_url=nats_url)).open())
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = opening.cancel()
        await asyncio.wait([opening])
        assert opening.cancelled() == was_running
