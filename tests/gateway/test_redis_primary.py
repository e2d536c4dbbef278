"""The store against real Redis servers that fail over, and ones that it cannot use."""

import asyncio
import socket
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import pytest
import redis

from baton_cli.brokers import find_broker, start_broker
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.settings import Settings
from baton_gateway.store.records import RedisStore, StoreError
from tests.support.brokers import Broker, redis_broker
from tests.support.waiting import eventually, wait_for

WRITES = {
    "put": lambda store: store.put("a", "b", {}),
    "update": lambda store: store.update("a", "b", {}, {"n": 1}),
    "swap": lambda store: store.swap("a", "b", None, b"{}"),
    "renew": lambda store: store.renew("a", ["b"]),
}
KEY = "baton:default:a:b"


def client(server, **options):
    return redis.Redis(LOOPBACK, server.port, **options)


@asynccontextmanager
async def opened(url):
    store = RedisStore(Settings.load(redis_url=url))
    try:
        await store.start()
        yield store
    finally:
        await store.close()


@pytest.mark.parametrize("write", WRITES)
async def test_a_write_to_a_demoted_primary_goes_to_its_successor(write, monkeypatch):
    """As at a cloud provider, the primary's name moves, and old connections stay open."""
    resolve = socket.getaddrinfo
    with redis_broker() as old, redis_broker() as new:
        primary = old
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, port, *rest: resolve(LOOPBACK, primary.port if port == 1 else port, *rest),
        )
        async with opened("redis://primary.invalid:1") as store:
            await asyncio.gather(*(store.get("a", "b") for _ in range(8)))
            demoted = client(old)
            assert len(demoted.client_list()) > 2
            demoted.replicaof(LOOPBACK, free_port())
            primary = new
            if write == "renew":
                client(new).set(KEY, "{}")
            await WRITES[write](store)
            assert client(new).ttl(KEY) > 0
            await eventually(lambda: len(demoted.client_list()) == 1)  # this test's own


@pytest.fixture
def watched(tmp_path):
    """A primary, its replica and a Sentinel. Data and Sentinel have different passwords."""
    guarded = "--requirepass", "da/ta", "--masterauth", "da/ta", "--dir", tmp_path
    with ExitStack() as stack:
        primary = stack.enter_context(redis_broker(*guarded, "--repl-diskless-sync-delay", "0"))
        replica = redis_broker(*guarded, "--replicaof", LOOPBACK, str(primary.port))
        stack.enter_context(replica)
        wait_for(lambda: client(replica, password="da/ta").info()["master_link_status"] == "up")
        (config := tmp_path / "sentinel.conf").write_text(
            f"bind {LOOPBACK}\n"
            "requirepass watch\n"
            f"sentinel monitor baton {LOOPBACK} {primary.port} 1\n"
            "sentinel auth-pass baton da/ta\n"
            "sentinel down-after-milliseconds baton 1500\n"
            "sentinel failover-timeout baton 5000\n"
        )
        sentinel = stack.enter_context(Broker("redis", config, "--sentinel"))
        replicas = client(sentinel, password="watch").sentinel_slaves
        wait_for(lambda: [r for r in replicas("baton") if r["master-link-status"] == "ok"])
        yield primary, replica, sentinel


@pytest.mark.parametrize("fault", ["killed", "replaced"])
async def test_the_store_follows_its_sentinels(watched, fault):
    primary, replica, sentinel = watched
    sentinels = f"{LOOPBACK}:{free_port()},{sentinel.address}"  # the first is down
    url = f"redis+sentinel://:da/ta@{sentinels}/baton/2?sentinel_password=watch"
    old, new = (client(server, password="da/ta", db=2) for server in (primary, replica))
    async with opened(url) as store:
        await asyncio.gather(*(store.update("a", "b", {}, {"n": 1}) for _ in range(150)))
        await eventually(lambda: b'"n":150' in (new.get(KEY) or b""))
        if fault == "killed":
            primary.stop()
        else:
            client(sentinel, password="watch").sentinel_failover("baton")
            old.execute_command("ACL SETUSER default -replicaof -slaveof")  # it stays writable

        async def writes_to_the_replica():
            with suppress(StoreError):
                await store.put("a", "later", {})
                old_has_it = fault == "replaced" and old.delete("baton:default:a:later")
                return not old_has_it and new.exists("baton:default:a:later")

        await eventually(writes_to_the_replica)
        assert await store.get("a", "b") == {"n": 150}


async def test_a_mistake_about_sentinels_is_named(watched):
    _, _, sentinel = watched
    for url, cause in [
        (f"redis://:watch@{sentinel.address}", "is a Sentinel; give redis+sentinel://"),
        (f"redis://{sentinel.address},{sentinel.address}", "several hosts must be Sentinels"),
        (f"redis+sentinel://{sentinel.address}", "HOST:PORT/NAME"),
        (f"redis+sentinel://{sentinel.address}/baton", "Authentication"),
        (f"redis+sentinel://{sentinel.address}/other?sentinel_password=watch", "'other'"),
    ]:
        with pytest.raises(StartupError) as refusal:
            async with opened(url):
                pass
        assert cause in str(refusal.value) and "<redis" not in str(refusal.value)


async def test_a_unix_socket_reaches_the_database_that_it_names(tmp_path):
    with redis_broker("--unixsocket", tmp_path / "socket") as server:
        async with opened(f"unix://{tmp_path}/socket?db=3") as store:
            await store.put("a", "b", {})
        assert client(server, db=3).exists(KEY)


def cluster_node(folder):
    bus_port = str(free_port())
    flags = "--cluster-enabled", "yes", "--cluster-port", bus_port, "--dir", folder
    return redis_broker(*flags, "--cluster-config-file", f"{bus_port}.conf"), bus_port


async def test_a_cluster_is_refused_unless_it_has_one_shard(tmp_path):
    (first, _) = cluster_node(tmp_path)
    (second, bus_port) = cluster_node(tmp_path)
    with first, second:
        one = client(first)
        other = client(second)
        one.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        await eventually(lambda: one.cluster("INFO")["cluster_state"] == "ok")
        async with opened(first.url) as store:
            await store.put("a", "b", {})
            assert await store.read("a", ["b", "c"]) == [b'{"version": 1}', None]

        one.execute_command("CLUSTER DELSLOTS", 0)
        other.execute_command("CLUSTER ADDSLOTS", 0)
        one.execute_command("CLUSTER MEET", LOOPBACK, second.port, bus_port)
        await eventually(lambda: int(one.cluster("INFO")["cluster_size"]) == 2)
        with pytest.raises(StartupError, match="a node of a Redis Cluster, which is not supported"):
            async with opened(first.url):
                pass


@pytest.mark.skipif(not find_broker("redis"), reason="redis-server is not installed")
async def test_the_private_redis_makes_room_when_it_is_full():
    async with AsyncExitStack() as stack:
        url = await start_broker("redis", stack, guarded=True)
        private = stack.enter_context(redis.Redis.from_url(url))
        assert private.info("memory")["maxmemory"] == 512 << 20
        private.config_set("maxmemory", "4mb")
        store = await stack.enter_async_context(opened(url))
        for name in range(100):
            await store.put("a", str(name), {"text": "x" * 100_000})
        assert await store.get("a", "99") and private.info("stats")["evicted_keys"]
