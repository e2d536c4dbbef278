"""The connection to real NATS servers, through what they can do to it."""

import re
import signal
from contextlib import asynccontextmanager

import pytest

from baton_core import bus
from baton_core.bus import Bus, Topic
from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_proto.v1.worker_pb2 import WorkerStatus
from tests.support.brokers import nats_broker
from tests.support.waiting import eventually

USERS = "authorization {{ users: [{{user: me, password: {}, permissions: {{{}}}}}] }}"
HEALTHY = USERS.format("right", "")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(bus, "_RETRY_SECONDS", 0.05)


class Echo:
    """A bus that hears itself."""

    def __init__(self, url):
        self.bus = Bus(Settings.load(nats_url=url))
        self.heard = []

    async def works(self):
        """Whether a message has come back since the last time that one did."""
        await self.bus.publish(Topic.HEARTBEAT, WorkerStatus())
        heard = self.heard
        self.heard = []
        return heard


@asynccontextmanager
async def echoing(url):
    echo = Echo(url)
    await echo.bus.open()
    await echo.bus.subscribe(lambda topic, _: echo.heard.append(topic))
    try:
        await eventually(echo.works)
        yield echo
    finally:
        await echo.bus.close()


@pytest.fixture
def reloadable(tmp_path):
    """A server, and a way to give it another configuration as it runs."""
    config = tmp_path / "nats.conf"
    config.write_text(HEALTHY)

    def reload(text):
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)

    with nats_broker("--config", config) as server:
        yield f"nats://me:right@{server.address}", reload


@pytest.mark.parametrize(
    ("config", "logged"),
    [
        (USERS.format("changed", ""), "(?i)authorization"),
        (USERS.format("right", 'subscribe: {deny: ">"}'), "permissions violation for subscription"),
        (f"{HEALTHY}\nmax_control_line: 16", "maximum control line"),
    ],
    ids=["password", "permission", "control line"],
)
async def test_it_recovers_from_an_error_that_the_server_sends(reloadable, config, logged, caplog):
    url, reload = reloadable
    async with echoing(url) as echo:
        reload(config)

        async def has_failed():
            await echo.works()
            return re.search(logged, caplog.text)

        await eventually(has_failed)
        echo.heard.clear()
        reload(HEALTHY)
        await eventually(echo.works)
    assert "right" not in caplog.text


async def test_it_recovers_when_max_connections_is_lowered_and_raised(reloadable, caplog):
    url, reload = reloadable
    async with echoing(url) as one, echoing(url) as other:
        reload(f"{HEALTHY}\nmax_connections: 1")
        await eventually(lambda: "maximum connections exceeded" in caplog.text)
        assert one.bus.is_connected != other.bus.is_connected
        reload(HEALTHY)
        await eventually(lambda: one.bus.is_connected and other.bus.is_connected)
        one.heard.clear(), other.heard.clear()
        await eventually(one.works)
        await eventually(other.works)


@pytest.mark.parametrize("form", ["nats://me:a,b@{}, nats://me:a,b@{}", "me:a,b@{},{}"])
async def test_any_server_of_a_list_will_do(form):
    first, second = (nats_broker("--user", "me", "--pass", "a,b") for _ in range(2))
    with first:
        async with echoing(form.format(second.address, first.address)) as echo:
            first.stop()
            await eventually(lambda: not echo.bus.is_connected)
            echo.heard.clear()
            with second:
                await eventually(echo.works)


async def test_a_token_is_a_login():
    with nats_broker("--auth", "to/ken") as server:
        async with echoing(f"nats://to/ken@{server.address}") as echo:
            assert echo.bus.is_connected


@pytest.mark.parametrize(
    ("url", "cause"),
    [("nats://a:b@one,nats://c:d@two", "the same credentials"), (",", "no server")],
)
def test_a_list_that_cannot_work_is_refused(url, cause):
    with pytest.raises(StartupError, match=cause):
        Bus(Settings.load(nats_url=url))
