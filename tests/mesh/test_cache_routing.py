"""Requests find the replica that holds their prefix, with no session to guide them."""

import asyncio
import random

import pytest

from baton_core.access import Trust
from baton_core.bus import Bus, Topic
from baton_core.prefixes import page_keys, short_key
from baton_core.settings import Settings
from baton_gateway.routing import discovery
from baton_gateway.routing.discovery import discover
from baton_gateway.routing.worker_state import WorkerState
from tests.gateway.harness import gateway
from tests.mesh.local import loaded, started
from tests.support.tiers import HOST, disk
from tests.support.waiting import eventually
from tests.support.workers import Pair, generation, running

DP2 = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}


class Conversations:
    def __init__(self, count):
        self.has_heard_all = None
        self._rng = random.Random(0)
        self._histories = [[] for _ in range(count)]
        self.replicas = set()

    async def next_turns(self, http):
        """The share of the earlier turns' tokens that a decode worker had cached."""
        self._rng.shuffle(self._histories)
        reusable = sum(map(len, self._histories))
        cached = await asyncio.gather(*(self._turn(http, each) for each in self._histories))
        await eventually(self.has_heard_all)
        return reusable and sum(cached) / reusable

    async def _turn(self, http, history):
        # A history of a few dozen tokens is cheaper to compute again than to queue for.
        history += self._rng.choices(range(10, 400), k=60 if history else 200)
        body = {"prompt": history, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
        reply = (await http.post("/v1/completions", json=body | {"baton": {}})).json()
        (choice,) = reply["choices"]
        history += choice["token_ids"]
        self.replicas.add((choice["baton"]["worker"], choice["baton"]["dp_rank"]))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("over_nats", [True, False])
async def test_turns_return_to_their_replica_also_through_a_new_gateway(
    over_nats, request, monkeypatch
):
    monkeypatch.setattr("baton_core.endpoint.HEARTBEAT_SECONDS", 1000)  # a new gateway has to ask
    monkeypatch.setattr(discovery, "HEARTBEAT_SECONDS", 1000)
    flags = {"nats_url": request.getfixturevalue("nats_url")} if over_nats else {}
    talks = Conversations(12)
    async with started("decode", "decode", max_total_tokens=4096, **DP2, **flags) as workers:
        states, create = {}, WorkerState.__init__

        def create_and_note(state, status, *rest):
            create(state, status, *rest)
            states[status.id] = state

        def has_heard_all():
            journals = {worker.status.id: worker.engine.journal for worker in workers}
            return all(
                not journal.has_unpublished
                and states[name].cache.number == journal.published.number
                for name, journal in journals.items()
            )

        monkeypatch.setattr(WorkerState, "__init__", create_and_note)
        talks.has_heard_all = has_heard_all
        async with gateway(*workers, **flags) as http:
            hits = [await talks.next_turns(http) for _ in range(3)]
        async with gateway(*workers, **flags) as http:
            hits.append(await talks.next_turns(http))
    print(hits)
    assert min(hits[1:]) >= 0.9 and len(talks.replicas) == 4


@pytest.mark.parametrize("later_event", [True, False])
async def test_a_lost_event_is_made_good_by_one_snapshot(nats_url, monkeypatch, later_event):
    monkeypatch.setattr("baton_core.endpoint.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "HEARTBEAT_SECONDS", 60)
    prompts, publish = [[token] * 41 for token in (10, 11, 12)], Bus.publish
    seen = discover(Settings.load(nats_url=nats_url), Trust())
    await seen.start()

    async def lossy(bus, topic, message):
        if topic is not Topic.CACHE:
            await publish(bus, topic, message)

    def knows(prompt):
        keys = map(short_key, page_keys(prompt, 4, 0))
        return seen.workers[worker.status.id].cache.leading(0, keys) == 10

    async with started("decode", nats_url=nats_url) as (worker,):
        await eventually(lambda: seen.workers)
        state, snapshots = seen.workers[worker.status.id], []
        index = worker.engine.journal.published
        snapshot = index.snapshot
        index.snapshot = lambda: snapshots.append(1) or snapshot()
        with monkeypatch.context() as patch:
            patch.setattr(Bus, "publish", lossy)
            if later_event:  # which then shows the gap before any heartbeat does
                patch.setattr(state, "apply_heartbeat", lambda status: None)
            await Pair(None, worker).generate(generation(prompts[0], 1))
            await eventually(lambda: worker.engine.journal.published.number)
            if later_event:
                patch.setattr(Bus, "publish", publish)
                await Pair(None, worker).generate(generation(prompts[1], 1))
            await eventually(lambda: knows(prompts[0]))
        await Pair(None, worker).generate(generation(prompts[2], 1))
        await eventually(lambda: knows(prompts[2]))
        assert len(snapshots) == 1
    await seen.close()


async def turn(http, prompt, **body):
    body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, "return_token_ids": True} | body
    reply = await http.post("/v1/completions", json=body | {"baton": {}})
    await asyncio.sleep(0.3)  # for its cache events
    return reply.json()["choices"][0]


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_salted_prompt_returns_to_the_worker_whose_tier_has_it(tier, tmp_path):
    flags = [HOST if tier == "host" else disk(tmp_path / name) for name in "abc"]
    prompts = [[seed] * 200 for seed in range(10, 14)]
    async with running(*(loaded("decode", **each) for each in flags)) as workers:
        async with gateway(*workers) as http:
            first = await asyncio.gather(*(turn(http, each, cache_salt="s") for each in prompts))
            await http.post("/flush_cache?tier=device" + ("&tier=host" if tier == "disk" else ""))
        async with gateway(*workers) as http:  # which has to ask for what they hold
            await asyncio.sleep(0.3)
            for prompt, before in zip(prompts, first, strict=True):
                after = (await turn(http, prompt, cache_salt="s"))["baton"]
                assert (after["worker"], after[f"{tier}_tokens"]) == (
                    before["baton"]["worker"],
                    196,
                )


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_prefill_worker_does_not_compute_what_decode_generated(tier, tmp_path):
    """It reads those pages from a shared disk. Without one, decode computes the new tokens."""
    flags = HOST if tier == "host" else disk(tmp_path)
    async with started("prefill", "decode", **flags) as workers, gateway(*workers) as http:
        prompt = list(range(10, 50))
        prompt += (await turn(http, prompt, max_tokens=81))["token_ids"]
        await turn(http, [*prompt, *range(50, 70)])
        computed = [worker.status.computed_tokens for worker in workers]
    assert computed == ([39, 20] if tier == "host" else [39 + 20, 0])
