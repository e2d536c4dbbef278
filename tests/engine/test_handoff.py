"""What the hand-off moves, and that no request reads or writes a page that is not its own."""

import asyncio
import threading

import grpc
import pytest
import torch

from baton_core.generation import Sampling
from baton_engine.cache.description import page_bytes
from tests.support.checkpoints import random_prompt, write_v32
from tests.support.drafts import draft_error, record_drafts
from tests.support.interleaved import InterleavedOps
from tests.support.oracle import TOLERANCE, oracle
from tests.support.waiting import eventually
from tests.support.workers import Pair, Worker, generation, running, settings_for, workers

EAGLE = {"speculative_algorithm": "EAGLE"}


def cached_bytes(worker, prompt):
    """Every buffer of the pages that the worker has cached for the prompt."""
    kv, cache, keys = worker.engine.schedulers[0].kv, worker.ranks[0].cache, []
    kv.extend_keys(keys, prompt)
    return cache.read_pages([kv.pools[0][key] for key in keys], cache.shard)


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
        page = page_bytes(pair.decode.ranks[0].cache.shard, 4)
        for prompt, pages in [(random_prompt(19), 0), (first, 10), (first + random_prompt(19), 15)]:
            await pair.generate(generation(prompt, 1))
            assert pair.decode.status.kv_bytes_received == pages * page


async def test_nothing_reads_pages_that_are_announced_but_late(v32, held_chunks):
    request = generation(random_prompt(60))
    async with workers(v32, **EAGLE) as pair:
        chains = record_drafts(pair.decode)
        reply = asyncio.create_task(pair.generate(request))
        await eventually(lambda: held_chunks and not pair.prefill.status.running)
        short = await pair.generate(generation(random_prompt(1), 5, Sampling(seed=1)))
        assert len(short.tokens) == 5 and not reply.done()
        held_chunks.release()
        oracle(v32).check(request.prompt, await reply)
    assert draft_error(oracle(v32), chains, request, await reply) < TOLERANCE


async def test_a_cancelled_transfer_cannot_write_to_the_next_owner_of_its_pages(v32, held_chunks):
    prompt = random_prompt(30)
    async with workers(v32, min_handoff_tokens=40, max_total_tokens=64) as pair:
        call = pair.call(generation(random_prompt(50)))
        await eventually(lambda: held_chunks)
        call.cancel()
        await pair.until_idle()
        await pair.generate(generation(prompt))
        held_chunks.release()
        await eventually(lambda: pair.decode.status.kv_bytes_received)
        reply = await pair.generate(generation(prompt))
        assert reply.cached_tokens == 28
        oracle(v32).check(prompt, reply)
        later = random_prompt(45)  # the link is still in step
        oracle(v32).check(later, await pair.generate(generation(later)))
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received


async def test_cancelling_at_any_moment_frees_every_page(v32):
    async with workers(v32, chunked_prefill_size=16, max_running_requests=2) as pair:
        for steps in range(12):
            calls = [pair.call(generation(random_prompt(90, (steps, i)), 1500)) for i in range(3)]
            until = len(pair.decode.commands) + 2 * steps
            await eventually(lambda until=until: len(pair.decode.commands) >= until)
            for call in calls:
                call.cancel()
        await pair.until_idle()
        prompt = random_prompt(50)
        oracle(v32).check(prompt, await pair.generate(generation(prompt)))


async def test_decode_computes_the_prompt_when_the_prefill_worker_goes(v32, held_chunks):
    prompt = random_prompt(60)
    async with workers(v32) as pair:
        reply = asyncio.create_task(pair.generate(generation(prompt, prompt_logprobs=1)))
        await eventually(lambda: held_chunks)
        await pair.prefill.stop()
        assert len((await reply).prompt_logprobs) == 59
        oracle(v32).check(prompt, await reply)


async def test_a_prefill_worker_keeps_nothing_for_a_decode_worker_that_goes(v32, held_chunks):
    async with workers(v32, chunked_prefill_size=8) as pair:
        call = pair.call(generation(random_prompt(1500)))
        await eventually(lambda: held_chunks)
        await pair.decode.stop()
        await eventually(
            lambda: pair.prefill.engine.is_idle and not pair.prefill.ranks[0].handoff.links
        )
        assert pair.prefill.status.pages_in_use == 0
        call.cancel()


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
    monkeypatch.setattr("baton_decode.peers.IDLE_SECONDS", 1000)
    async with workers(v32, max_pairs=1) as pair, workers(v32) as other:
        for seed, prefill in enumerate([pair.prefill, other.prefill, pair.prefill]):
            sent, prompt = prefill.status.kv_bytes_sent, random_prompt(30, seed)
            oracle(v32).check(prompt, await Pair(prefill, pair.decode).generate(generation(prompt)))
            assert prefill.status.kv_bytes_sent > sent
            await eventually(lambda: len(pair.decode.ranks[0].handoff.links) == 1)
            if prefill is not pair.prefill:
                await eventually(lambda: not pair.prefill.ranks[0].handoff.links)


async def test_the_prefill_replica_that_the_router_chose_computes_the_prompt(llama):
    flags = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
    async with workers(llama, prefill_flags=flags) as pair:
        for seed, replica in enumerate([1, 1, 0]):
            pair.prefill.commands.clear()
            chosen = Pair(pair.prefill, pair.decode, replica)
            reply = await chosen.generate(generation(random_prompt(30, seed)))
            computed = {
                i for p in pair.prefill.plans for i, r in enumerate(p.replicas) if r.segments
            }
            assert (computed, reply.stats.handed_off_tokens) == ({replica}, 29)


async def test_a_back_end_may_lay_its_buffers_out_as_it_likes(v32):
    """The prefill worker keeps each layer's buffers in one row, and the decode worker apart."""
    prompt, settings = random_prompt(40), settings_for(v32, **EAGLE)
    prefill = Worker(settings, "prefill", InterleavedOps(torch.float32))
    async with running(prefill, Worker(settings, "decode")) as (_, decode):
        reply = await Pair(prefill, decode).generate(generation(prompt))
        assert torch.equal(cached_bytes(prefill, prompt), cached_bytes(decode, prompt))
    assert reply.stats.handed_off_tokens == 39
    oracle(v32).check(prompt, reply)
    cache = prefill.ranks[0].cache
    assert not cache[next(iter(cache.shard))].values.is_contiguous()
