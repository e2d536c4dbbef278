from contextlib import aclosing

from baton_core.prefixes import CacheIndex, CacheJournal, page_keys, short_key
from tests.gateway.harness import running

NATS_PAYLOAD = 1 << 20


async def test_a_flood_of_changes_comes_in_numbered_events_that_nats_can_carry():
    journal = CacheJournal()
    index = CacheIndex()
    keys = list(page_keys(list(range(140_001)), 1, 0))
    for key in keys:
        journal.record(1, key, True)
    journal.record(1, keys[-1], False)
    async with aclosing(journal.events()) as events, running(journal.run("worker")):
        while index.leading(1, map(short_key, keys)) < len(keys) - 1:
            event = await anext(events)
            assert event.number == index.number + 1 and event.ByteSize() < NATS_PAYLOAD
            index.apply(event)
    assert index.leading(1, map(short_key, keys)) == len(keys) - 1
    assert index.leading(0, map(short_key, keys)) == 0
