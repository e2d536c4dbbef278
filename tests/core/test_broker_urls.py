"""Passwords of any characters reach real brokers, and no part of one reaches a message."""

import logging
from urllib.parse import quote

import pytest

from baton_core import bus
from baton_core.broker_urls import BrokerUrl
from baton_core.bus import Bus
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.settings import Settings
from baton_gateway.store.records import RedisStore
from tests.support.brokers import nats_broker, redis_broker

UNESCAPED = "QX/ZJ?VK#WQ@JZ:[XQ],KV+= é"  # a URL can hold all but an escape as it is
ANYTHING = f"--{UNESCAPED}%2F?password=,nats://$(X)'\"\\\n"


async def connect(broker, **flags):
    settings = Settings.load(**{f"{broker}_{name}": value for name, value in flags.items()})
    client = Bus(settings) if broker == "nats" else RedisStore(settings)
    try:
        await (client.open() if broker == "nats" else client.start())
        return broker == "redis" or client.is_connected
    finally:
        await client.close()


@pytest.mark.parametrize("broker", ["nats", "redis"])
@pytest.mark.parametrize(
    ("password", "login", "beside"),
    [
        (ANYTHING, "default", ANYTHING),
        (ANYTHING, f"default:{quote(ANYTHING, safe='')}", None),
        (UNESCAPED, f"default:{UNESCAPED}", None),
    ],
    ids=["beside the URL", "escaped", "unescaped"],
)
async def test_a_password_may_hold_any_character(broker, password, login, beside):
    servers = {
        "nats": nats_broker("--user", "default", "--pass", password),
        "redis": redis_broker("--requirepass", password),
    }
    with servers[broker] as server:
        assert await connect(broker, url=f"{broker}://{login}@{server.address}", password=beside)


@pytest.mark.parametrize(
    ("broker", "form"),
    [
        ("nats", "nats://me:{secret}@{address}"),
        ("nats", "{secret}@{address},nats://{secret}@{address}"),
        ("nats", "nats://me:QX"),
        ("nats", "http://me:{secret}@{address}"),
        ("redis", "redis://:{secret}@{address}/0"),
        ("redis", "redis://me:123/{secret}@{address}"),
        ("redis", "redis://{address}?db=1&password=QX@ZJ"),
        ("redis", "redis://:{secret}@{address}x"),
        ("redis", ":{secret}@{address}"),
        ("redis", "redis+sentinel://:{secret}@{address}/name?sentinel_password=QX@ZJ"),
    ],
)
async def test_no_part_of_a_password_is_told(broker, form, caplog, monkeypatch):
    monkeypatch.setattr(bus, "_CONNECT_SECONDS", 0.05)
    caplog.set_level(logging.DEBUG)
    url = form.format(secret=UNESCAPED, address=f"{LOOPBACK}:{free_port()}")
    with pytest.raises(StartupError, match=f"--{broker}-url") as refusal:
        await connect(broker, url=url)
    told = f"{refusal.value} {caplog.text}".upper()
    assert not [part for part in ("QX", "ZJ", "VK", "WQ", "JZ", "XQ", "KV", "123/") if part in told]


@pytest.mark.parametrize(
    ("url", "hosts", "path", "password", "options"),
    [
        ("redis://[::1]:7/2\n", ("[::1]:7",), "/2", None, {}),
        ("unix://:pw@/run/redis.sock?db=3", (), "/run/redis.sock", "pw", {"db": "3"}),
        ("rediss://h?password=a@b", ("h",), "", None, {"password": "a@b"}),
    ],
)
def test_the_forms_of_redis_py_keep_their_meaning(url, hosts, path, password, options):
    parsed = BrokerUrl.parse(url, "--redis-url")
    assert (parsed.hosts, parsed.path) == (hosts, path)
    assert (parsed.password, parsed.options) == (password, options)
