"""The hand-off when things go wrong, and what it moves when they do not."""

import asyncio
import threading
from dataclasses import replace

import grpc
import pytest
import torch

from baton_core.generation import Sampling
from baton_engine.cache.description import bytes_per_token
from baton_engine.handoff.pairs import SendingEnd
from tests.support.checkpoints import random_prompt, write_v32
from tests.support.drafts import draft_error, record_drafts
from tests.support.oracle import TOLERANCE, oracle
from tests.support.waiting import eventually
from tests.support.workers import Pair, generation, workers

EAGLE = {"speculative_algorithm": "EAGLE"}


@pytest.fixture
def held_parcels(monkeypatch):
    """Parcels wait in this list until `release` is called."""

    class Held(list):
        def release(self):
            monkeypatch.undo()
            for end, parcel in self:
                end.send(parcel)

    held = Held()
    monkeypatch.setattr("baton_decode.links._IDLE_SECONDS", 1000)
    monkeypatch.setattr(SendingEnd, "send", lambda end, parcel: held.append((end, parcel)))
    return held


def cached_bytes(worker, prompt):
    """Every buffer of the pages that the worker has cached for the prompt."""
    pool, cache, keys = worker.engine.schedulers[0].pool, worker.ranks[0].cache, []
    pool.extend_keys(keys, prompt)
    assert len(pool.match(keys)) == len(keys)
    return cache.export(pool.match(keys), cache.held)


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
async def test_every_buffer_arrives_as_it_would_have_been_computed(v32, cache):
    """Chunked and handed over, against whole and local. The draft layer's buffers are included."""
    prompt, flags = random_prompt(70), {"kv_cache_dtype": cache, **EAGLE}
    async with (
        workers(v32, chunked_prefill_size=9, **flags) as split,
        workers(v32, prefill_workers=0, **flags) as local,
    ):
        await split.generate(generation(prompt))
        await local.generate(generation(prompt))
        assert torch.equal(cached_bytes(split.decode, prompt), cached_bytes(local.decode, prompt))


async def test_pages_evicted_at_decode_come_back_whole_from_the_prefill_cache(v32):
    prompt = random_prompt(60)
    roomy = {"max_total_tokens": 2048}
    async with workers(v32, max_total_tokens=80, prefill_flags=roomy, **EAGLE) as pair:
        await pair.generate(generation(prompt))
        before = cached_bytes(pair.decode, prompt)
        await pair.generate(generation(random_prompt(69)))
        received = pair.decode.status.kv_bytes_received
        assert (await pair.generate(generation(prompt))).cached_tokens == 56
        assert pair.decode.status.kv_bytes_received > received
        assert torch.equal(cached_bytes(pair.decode, prompt), before)


async def test_only_missing_pages_cross_and_only_from_the_threshold_on(v32):
    first = random_prompt(41)
    async with workers(v32, min_handoff_tokens=20) as pair:
        page = 4 * bytes_per_token(pair.decode.ranks[0].cache.held)
        for prompt, pages in [(random_prompt(19), 0), (first, 10), (first + random_prompt(19), 15)]:
            await pair.generate(generation(prompt, 1))
            assert pair.decode.status.kv_bytes_received == pages * page


async def test_nothing_reads_pages_that_are_announced_but_late(v32, held_parcels):
    request = generation(random_prompt(60))
    async with workers(v32, **EAGLE) as pair:
        chains = record_drafts(pair.decode)
        reply = asyncio.create_task(pair.generate(request))
        await eventually(lambda: held_parcels and not pair.prefill.status.running)
        short = await pair.generate(generation(random_prompt(1), 5, Sampling(seed=1)))
        assert len(short.tokens) == 5 and not reply.done()
        held_parcels.release()
        oracle(v32).check(request.prompt, await reply)
    assert draft_error(oracle(v32), chains, request, await reply) < TOLERANCE


async def test_a_cancelled_transfer_cannot_write_to_the_next_owner_of_its_pages(v32, held_parcels):
    prompt = random_prompt(30)
    async with workers(v32, min_handoff_tokens=40, max_total_tokens=64) as pair:
        call = pair.call(generation(random_prompt(50)))
        await eventually(lambda: held_parcels)
        call.cancel()
        await pair.until_idle()
        await pair.generate(generation(prompt))
        held_parcels.release()
        await eventually(lambda: pair.decode.status.kv_bytes_received)
        reply = await pair.generate(generation(prompt))
        assert reply.cached_tokens == 28
        oracle(v32).check(prompt, reply)
        later = random_prompt(45)  # the link is still in step
        oracle(v32).check(later, await pair.generate(generation(later)))
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received


async def test_cancelling_at_any_moment_frees_every_page(v32):
    async with workers(v32, chunked_prefill_size=16, max_running_requests=2) as pair:
        for delay in range(12):
            calls = [pair.call(generation(random_prompt(90, (delay, i)), 1500)) for i in range(3)]
            await asyncio.sleep(0.01 * delay)
            for call in calls:
                call.cancel()
        await pair.until_idle()
        prompt = random_prompt(50)
        oracle(v32).check(prompt, await pair.generate(generation(prompt)))


async def test_decode_computes_the_prompt_when_the_prefill_worker_goes(v32, held_parcels):
    prompt = random_prompt(60)
    async with workers(v32) as pair:
        reply = asyncio.create_task(pair.generate(generation(prompt, prompt_logprobs=1)))
        await eventually(lambda: held_parcels)
        await pair.prefill.stop()
        assert len((await reply).prompt_logprobs) == 59
        oracle(v32).check(prompt, await reply)


async def test_a_prefill_worker_keeps_nothing_for_a_decode_worker_that_goes(v32, held_parcels):
    async with workers(v32, chunked_prefill_size=8) as pair:
        call = pair.call(generation(random_prompt(1500)))
        await eventually(lambda: held_parcels)
        await pair.decode.stop()
        await eventually(
            lambda: pair.prefill.engine.is_idle and not pair.prefill.ranks[0].port._links
        )
        assert pair.prefill.status.pages_in_use == 0
        call.cancel()


async def test_a_send_that_fails_is_reported_to_the_decode_worker(v32, monkeypatch, caplog):
    def fail(end, *_):
        end._queue.get()
        raise RuntimeError("the wire is cut")

    monkeypatch.setattr(SendingEnd, "_work", fail)
    monkeypatch.setattr("baton_decode.transfers._LANDING_SECONDS", 1000)
    prompt = random_prompt(60)
    async with workers(v32) as pair:
        oracle(v32).check(prompt, await pair.generate(generation(prompt)))
    assert "hand-off failed" in caplog.text


async def test_a_parcel_of_the_wrong_size_breaks_the_link_and_the_next_request_pairs_again(
    v32, held_parcels, caplog
):
    async with workers(v32) as pair:
        prompt = random_prompt(60)
        reply = asyncio.create_task(pair.generate(generation(prompt)))
        await eventually(lambda: held_parcels)
        end, parcel = held_parcels.pop()
        held_parcels.append((end, replace(parcel, data=parcel.data.repeat(2))))
        held_parcels.release()
        oracle(v32).check(prompt, await reply)
        assert "hand-off failed" in caplog.text
        assert pair.decode.status.kv_bytes_received == 0
        await pair.generate(generation(random_prompt(61)))
        assert pair.decode.status.kv_bytes_received > 0


async def test_an_idle_link_closes_with_its_threads_and_opens_again(v32):
    def link_threads():
        return {thread for thread in threading.enumerate() if ">" in thread.name}

    others = link_threads()
    async with workers(v32) as pair:
        await pair.generate(generation(random_prompt(30)))
        assert len(link_threads() - others) == 2
        await eventually(lambda: not link_threads() - others)
        received = pair.decode.status.kv_bytes_received
        await pair.generate(generation(random_prompt(30, seed=1)))
        assert pair.decode.status.kv_bytes_received == 2 * received


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"page_size": 8}, "page size is 8 at prefill and 4 at decode"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "cache dtype is fp8_e4m3 at prefill"),
        ({"dtype": "bfloat16"}, "dtype is bfloat16 at prefill and float32 at decode"),
        (EAGLE, "draft layer is on at prefill and off at decode"),
        ({"model": {"seed": 1}}, "checkpoint is "),
        ({"model": {"rope_theta": 500}}, "config rope_parameters is "),
    ],
)
async def test_mismatched_workers_refuse_to_pair_and_say_why(
    v32, difference, named, tmp_path, caplog
):
    if "model" in difference:
        difference = {"model": write_v32(tmp_path, **difference["model"])}
    prompt = random_prompt(30)
    async with workers(v32, prefill_flags=difference) as pair:
        oracle(v32).check(prompt, await pair.generate(generation(prompt)))
        await eventually(lambda: "refusing to pair" in caplog.text)
        assert pair.decode.status.kv_bytes_received == 0
    assert named in caplog.text


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (generation([]), "empty"),
        (generation([5, 509]), "token id 509"),
        (generation([-1]), "token id -1"),
        (generation([5], 0), "max_tokens"),
        (generation([5] * 2040, 9), "context length is 2048"),
        (generation([5], logprobs=21), "logprobs"),
        (generation([5], sampling=Sampling(temperature=float("nan"))), "temperature"),
        (generation([5], sampling=Sampling(logit_bias={600: 1})), "logit_bias"),
    ],
)
async def test_a_bad_request_is_refused_and_disturbs_no_other(llama, bad, named):
    prompt = random_prompt(9)
    async with workers(llama, prefill_workers=0) as pair:
        good = asyncio.create_task(pair.generate(generation(prompt)))
        with pytest.raises(grpc.aio.AioRpcError, match=named) as refusal:
            await pair.generate(bad)
        assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        oracle(llama).check(prompt, await good)


async def test_a_request_may_fill_the_whole_cache(v32):
    async with workers(v32, max_total_tokens=48, **EAGLE) as pair:
        prompt, limit = random_prompt(20), pair.decode.engine.context_length
        reply = await pair.generate(generation(prompt, limit - 20, Sampling(temperature=9)))
    assert (limit, len(reply.tokens)) == (45, 25)
    oracle(v32).check(prompt, reply)


async def test_a_decode_worker_keeps_no_more_than_max_pairs(v32, monkeypatch):
    monkeypatch.setattr("baton_decode.links._IDLE_SECONDS", 1000)
    async with workers(v32, max_pairs=1) as pair, workers(v32) as other:
        for seed, prefill in enumerate([pair.prefill, other.prefill, pair.prefill]):
            sent, prompt = prefill.status.kv_bytes_sent, random_prompt(30, seed)
            oracle(v32).check(prompt, await Pair(prefill, pair.decode).generate(generation(prompt)))
            assert prefill.status.kv_bytes_sent > sent
            await eventually(lambda: len(pair.decode.ranks[0].port._links) == 1)
            if prefill is not pair.prefill:
                await eventually(lambda: not pair.prefill.ranks[0].port._links)


async def test_copies_wait_in_a_bounded_queue_for_a_slow_peer(v32, monkeypatch):
    monkeypatch.setattr("baton_engine.worker.engine._UNSENT_BYTES", 0)  # leaves one chunk
    flowing, work = threading.Event(), SendingEnd._work
    monkeypatch.setattr(SendingEnd, "_work", lambda *args: flowing.wait() and work(*args))
    prompt = random_prompt(100)
    async with workers(v32, chunked_prefill_size=16) as pair:
        reply = asyncio.create_task(pair.generate(generation(prompt)))
        active = pair.prefill.engine.schedulers[0].active
        await eventually(lambda: active and active[0].computed == 99)
        assert active[0].export.sent == 4
        flowing.set()
        oracle(v32).check(prompt, await reply)
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received


async def test_a_peer_whose_pages_never_arrive_is_left_alone(v32, held_parcels, monkeypatch):
    monkeypatch.setattr("baton_decode.transfers._LANDING_SECONDS", 0.1)
    async with workers(v32) as pair:
        for prompt in random_prompt(30), random_prompt(31):
            oracle(v32).check(prompt, await pair.generate(generation(prompt)))
            assert len(held_parcels) == 1
