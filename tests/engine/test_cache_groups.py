"""Sliding windows against transformers, and the pages that each kind of cache group keeps."""

import asyncio
import shutil
import threading

import pytest
import torch

from baton_core.generation import Sampling
from baton_engine.cache.description import Buffer
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.storage import KVCache
from baton_kernels import Ops
from tests.support.checkpoints import WINDOW, random_prompt
from tests.support.odd_checkpoints import edit_config
from tests.support.oracle import Oracle, oracle
from tests.support.waiting import eventually
from tests.support.workers import generation, workers

PAGE = 4
LONG = 5 * WINDOW
WINDOW_PAGES = -(-WINDOW // PAGE) + 1  # a window seldom starts at a page's start
REPETITIVE = {"logit_bias": {7: 20, 8: 20, 9: 20}}


def test_the_window_changes_the_answers_that_the_other_tests_check(mistral, tmp_path):
    unlimited = shutil.copytree(mistral, tmp_path / "unlimited")
    edit_config(unlimited, sliding_window=10 * LONG)
    prompt = random_prompt(LONG)
    assert (oracle(mistral).logits(prompt) - Oracle(unlimited).logits(prompt)).abs().max() > 1


@pytest.mark.parametrize("model", ["mistral", "ministral"])
@pytest.mark.parametrize(
    "flags",
    [
        {"prefill_workers": 0},
        {"chunked_prefill_size": 13},
        {"chunked_prefill_size": 13, "prefill_tp_size": 2, "attn_cp_size": 2, "decode_tp_size": 4},
        {"chunked_prefill_size": 7, "as_on_gpu": True, "ops": Ops(torch.float32)},
    ],
    ids=["local", "handed-off", "unequal-layouts", "reference-overlapped"],
)
async def test_cold_and_cached_prompts_of_up_to_five_windows(model, flags, request):
    folder = request.getfixturevalue(model)
    async with workers(folder, **flags) as pair:
        for length in (WINDOW - 1, WINDOW, WINDOW + 1, LONG):
            prompt = random_prompt(length)
            cold = await pair.generate(generation(prompt, WINDOW + 3, prompt_logprobs=2))
            oracle(folder).check(prompt, cold)
            assert cold.stats.handed_off_tokens == (length - 1 if pair.prefill else 0)
            next_turn = prompt + cold.tokens + random_prompt(9)
            cached = await pair.generate(generation(next_turn))
            oracle(folder).check(next_turn, cached)
            assert cached.cached_tokens == (length + WINDOW + 2) // PAGE * PAGE


@pytest.mark.parametrize("model", ["mistral", "ministral"])
@pytest.mark.parametrize("as_on_gpu", [False, True])
@pytest.mark.parametrize("prefill_workers", [0, 1])
async def test_speculation_and_preemption_change_no_bit(model, as_on_gpu, prefill_workers, request):
    folder = request.getfixturevalue(model)
    requests = [
        generation(random_prompt(5 + 9 * seed), LONG - 9 * seed, Sampling(seed=seed, **REPETITIVE))
        for seed in range(6)
    ]
    async with workers(folder, prefill_workers=0, disable_radix_cache=True) as pair:
        expected = [await pair.generate(each) for each in requests]
    flags = {"speculative_algorithm": "NGRAM", "chunked_prefill_size": 8, "as_on_gpu": as_on_gpu}
    tokens = 64 if model == "mistral" else 128
    async with workers(
        folder, prefill_workers=prefill_workers, max_total_tokens=tokens, **flags
    ) as pair:
        replies = await pair.generate_together(requests)
        status = pair.decode.status
    for each, reply, wanted in zip(requests, replies, expected, strict=True):
        assert (reply.tokens, reply.logprobs) == (wanted.tokens, wanted.logprobs)
        oracle(folder).check(each.prompt, reply)
    assert status.preemptions and 0 < status.accepted_tokens < status.draft_tokens
    assert bool(status.kv_bytes_received) == bool(prefill_workers)


async def test_only_the_pages_of_the_window_are_held_and_handed_off(mistral):
    """The KV cache is far smaller than the request."""
    prompt, held = random_prompt(10 * WINDOW), []
    async with workers(mistral, max_total_tokens=48, chunked_prefill_size=8) as pair:
        kv = pair.decode.engine.schedulers[0].kv
        pair.decode.before_step = lambda plan: held.append(kv.pages_in_use)
        reply = await pair.generate(generation(prompt, LONG))
        page_bytes = pair.decode.ranks[0].cache.page_bytes[0]
        assert 0 < pair.decode.status.kv_bytes_received <= WINDOW_PAGES * page_bytes
        assert pair.decode.engine.context_length == 2048
    assert max(held) == WINDOW_PAGES
    oracle(mistral).check(prompt, reply)


async def test_prompts_that_are_preempted_at_prefill_send_each_page_and_score_once(mistral):
    prompts = [random_prompt(length) for length in (LONG, 50, 20, 9, 45, 21)]
    may_run = threading.Event()
    small = {"max_total_tokens": 64, "chunked_prefill_size": 8}
    async with workers(mistral, prefill_flags=small) as pair:
        # All six are queued before the first step, so that they compete for pages.
        pair.prefill.before_step = lambda plan: plan.computes and may_run.wait(60)
        requests = [generation(prompt, prompt_logprobs=1) for prompt in prompts]
        asking = asyncio.create_task(pair.generate_all(requests))
        await eventually(lambda: pair.prefill.engine.request_count == len(prompts))
        may_run.set()
        replies = await asking
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received
        assert pair.prefill.status.preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.stats.handed_off_tokens == len(reply.prompt_logprobs) == len(prompt) - 1
        oracle(mistral).check(prompt, reply)


def test_a_compressed_group_keeps_one_entry_for_each_whole_run_of_tokens():
    group = CacheGroup(tokens_per_entry=4)
    buffer = Buffer("layer.", "compressed", 1, 2, torch.float32, group)
    cache = KVCache({buffer: range(1)}, 3, 8, Ops(torch.float32))
    positions = torch.arange(14, dtype=torch.int32)
    pages = torch.tensor([2, 0], dtype=torch.int32)[positions // 8]
    cache[buffer].values.zero_()
    vectors = positions[:, None, None].expand(-1, 1, 2).float()
    cache.ops.write_cache(cache[buffer], cache.slots(group, pages, positions), vectors)
    assert cache.page_bytes == [2 * 2 * 4]
    entries = cache.read_pages([2, 0], cache.shard).view(torch.float32)[::2]
    assert entries.tolist() == [3, 7, 11, 0]
