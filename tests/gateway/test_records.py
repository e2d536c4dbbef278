import asyncio
import json

import pytest
from redis.asyncio import Redis

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.settings import Settings
from baton_gateway.store import records
from baton_gateway.store.records import MemoryStore, RedisStore, StoreError
from tests.support.waiting import eventually


@pytest.fixture(params=["redis", "memory"])
async def store(request):
    store = MemoryStore()
    if request.param == "redis":
        store = RedisStore(Settings.load(redis_url=request.getfixturevalue("redis_url")))
    await store.start()
    yield store
    await store.close()


redis_only = pytest.mark.parametrize("store", ["redis"], indirect=True)


async def test_records_are_kept_apart_by_kind_and_name(store):
    keys = [("a", "b"), ("b", "b"), ("a", "b:c"), ("a", "b%3Ac"), ("a", "größe *\r\n")]
    for key in keys:
        await store.put(*key, {"key": "stale"})
        await store.put(*key, {"key": list(key)})
    assert [await store.get(*key) for key in keys] == [{"key": list(key)} for key in keys]
    assert await store.get("a", "absent") is None


async def test_concurrent_updates_all_count(store):
    await store.put("a", "b", {"kept": "größe/", "set": 0})
    await asyncio.gather(*(store.update("a", "b", {"set": None}, {"n": 2**33}) for _ in range(50)))
    assert await store.get("a", "b") == {"kept": "größe/", "set": None, "n": 50 * 2**33}
    assert [await store.delete("a", "b") for _ in range(2)] == [True, False]
    assert await store.get("a", "b") is None


async def test_a_record_expires(store):
    await store.put("a", "brief", {}, lifetime=0.05)
    await store.put("a", "lasting", {})

    async def has_expired():
        return await store.get("a", "brief") is None

    await eventually(has_expired)
    assert await store.get("a", "lasting") == {}


async def test_a_swap_needs_the_bytes_that_are_there(store):
    for old, new, swapped, left in [
        (b"x", b"one", False, None),
        (None, b"one", True, b"one"),
        (None, b"two", False, b"one"),
        (b"one", b"\xff\0", True, b"\xff\0"),
        (b"one", None, False, b"\xff\0"),
        (b"\xff\0", None, True, None),
    ]:
        assert await store.swap("a", "b", old, new) == swapped
        assert await store.read("a", ["absent", "b"]) == [None, left]
    assert await store.read("a", []) == []


async def test_a_renewed_record_outlives_its_first_lifetime(store):
    for name in ("renewed", "brief"):
        await store.put("a", name, {}, lifetime=1)
    assert await store.renew("a", ["renewed"])
    assert not await store.renew("a", ["absent", "renewed"])

    async def has_expired():
        return await store.get("a", "brief") is None

    await eventually(has_expired)
    assert await store.get("a", "renewed") == {}


async def test_another_versions_record_is_absent(store, monkeypatch):
    await store.put("a", "b", {"c": 1})
    monkeypatch.setattr(records, "FORMAT_VERSION", records.FORMAT_VERSION + 1)
    assert await store.get("a", "b") is None


async def test_more_callers_than_connections_are_all_served(store):
    await store.put("a", "b", {"c": 1})
    assert await asyncio.gather(*(store.get("a", "b") for _ in range(150))) == [{"c": 1}] * 150


async def test_memory_makes_room_by_dropping_the_oldest():
    store = MemoryStore(capacity=2500)
    for name in "abac":
        await store.put("kind", name, {"text": "x" * 1000})
    assert [await store.get("kind", name) is not None for name in "abc"] == [True, False, True]


@redis_only
async def test_redis_holds_versioned_json_that_expires(store, redis_url):
    await store.put("session", "abc", {"decode": "d"})
    async with Redis.from_url(redis_url) as redis:
        key = "baton:default:session:abc"
        assert json.loads(await redis.get(key)) == {"version": 1, "decode": "d"}
        assert await redis.ttl(key) > 0


@redis_only
async def test_a_restart_of_redis_fails_only_the_calls_made_while_it_is_down(store, redis_server):
    redis_server.stop()
    redis_server.start()
    await store.put("a", "b", {})
    redis_server.stop()
    with pytest.raises(StoreError, match="cannot use Redis"):
        await store.get("a", "b")
    redis_server.start()
    assert await store.get("a", "b") is None


async def test_an_unreachable_redis_ends_start_up_without_showing_the_password():
    store = RedisStore(Settings.load(redis_url=f"redis://:secret@{LOOPBACK}:{free_port()}"))
    with pytest.raises(StartupError, match="cannot use Redis") as refused:
        await store.start()
    assert "secret" not in str(refused.value)
