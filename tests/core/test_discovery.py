import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import nats
import pytest

from baton_core import discovery
from baton_core.discovery import NatsDiscovery, StaticDiscovery, announce
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from tests.gateway.harness import ScriptedWorker, eventually, running


class Mesh:
    """A discovery, and a way to bring up a worker that it should find."""

    def __init__(self, nats_url):
        self._nats_url, self._port = nats_url, free_port()
        address = f"{LOOPBACK}:{self._port}"
        self.discovery = NatsDiscovery(nats_url) if nats_url else StaticDiscovery([address])

    def ids(self):
        return [status.id for status in self.discovery.workers()]

    @asynccontextmanager
    async def worker(self, worker):
        async with AsyncExitStack() as stack:
            await worker.start(self._port)
            stack.push_async_callback(worker.stop)
            if self._nats_url:
                await stack.enter_async_context(
                    running(announce(self._nats_url, worker.heartbeats()))
                )
            await eventually(lambda: self.ids() == [worker.status.id])
            yield worker


@pytest.fixture
def no_expiry(monkeypatch):
    monkeypatch.setattr(discovery, "EXPIRY_SECONDS", 1e9)


@pytest.fixture(params=["nats", "static"])
async def mesh(request, no_expiry):
    mesh = Mesh(request.getfixturevalue("nats_url") if request.param == "nats" else None)
    await mesh.discovery.start()
    yield mesh
    await mesh.discovery.close()


async def test_heartbeats_keep_a_workers_load_current(mesh):
    async with mesh.worker(ScriptedWorker("a")) as worker:
        worker.status.running = 7
        await eventually(lambda: mesh.discovery.workers() == [worker.status])


async def test_a_worker_that_leaves_is_dropped_and_its_successor_found(mesh):
    for name in ("first", "second"):
        async with mesh.worker(ScriptedWorker(name)):
            assert mesh.ids() == [name]
        await eventually(lambda: mesh.ids() == [])


async def test_a_silent_worker_expires(mesh, monkeypatch):
    class Frozen(ScriptedWorker):
        async def heartbeats(self):
            yield self.status
            await asyncio.Event().wait()

    async with mesh.worker(Frozen("a")):
        monkeypatch.setattr(discovery, "EXPIRY_SECONDS", 0.05)
        await eventually(lambda: mesh.ids() == [])


async def test_a_forgotten_worker_returns_with_its_next_heartbeat(mesh):
    async with mesh.worker(ScriptedWorker("a")):
        mesh.discovery.forget("a")
        assert mesh.ids() == []
        await eventually(lambda: mesh.ids() == ["a"])


@pytest.mark.parametrize("mesh", ["nats"], indirect=True)
async def test_both_ends_outlive_a_restart_of_nats_and_a_stray_message(mesh, nats_server):
    async with mesh.worker(ScriptedWorker("a")) as worker:
        stranger = await nats.connect(nats_server.url)
        await stranger.publish("baton.default.workers.heartbeat", b"\xff\xff")
        await stranger.drain()
        nats_server.stop()
        nats_server.start()
        worker.status.running = 7
        await eventually(lambda: mesh.discovery.workers() == [worker.status])


async def test_an_unreachable_nats_ends_start_up_without_showing_the_password(monkeypatch):
    monkeypatch.setattr(discovery, "_CONNECT_SECONDS", 0.1)
    url = f"nats://me:secret@{LOOPBACK}:{free_port()}"
    for start in (NatsDiscovery(url).start(), announce(url, ScriptedWorker("a").heartbeats())):
        with pytest.raises(StartupError, match="cannot reach NATS") as refused:
            await start
        assert "secret" not in str(refused.value)
