"""DeepSeek-V4's windows and open groups, through everything that moves or reuses a KV cache.

Three of these tests are named after faults that other servers have shipped.
"""

from dataclasses import replace

import pytest

from baton_core.generation import Sampling, Switches
from tests.support.checkpoints import random_prompt
from tests.support.drafts import draft_error, record_drafts
from tests.support.oracle import TOLERANCE
from tests.support.v4 import TINY
from tests.support.workers import generation, workers

COLD = Switches(prefix_cache=False, handoff=False, speculation=False)
REPETITIVE = {"logit_bias": {7: 20, 8: 20, 9: 20}}
# The pools of the windows then hold some tens of tokens, and that of ratio 128 about 300.
SMALL_WINDOWS = {"max_running_requests": 2, "chunked_prefill_size": 30}


@pytest.fixture
def v4(random_model):
    return random_model("v4", 0)


def answer(reply):
    return reply.tokens, reply.logprobs


async def cold_answer(pair, request):
    return answer(await pair.generate(replace(request, switches=COLD)))


@pytest.mark.parametrize("prefill_workers", [0, 1])
async def test_a_prefix_hit_never_reads_a_stale_window(prefill_workers, v4):
    """The entries of a prefix outlive its windows, and alone they are no hit."""
    first = random_prompt(150)
    async with workers(v4.folder, prefill_workers=prefill_workers, **SMALL_WINDOWS) as pair:

        async def hit_on(prompt):
            reply = await pair.generate(generation(prompt, 3))
            v4.judge.check(prompt, reply)
            return reply.cached_tokens

        assert await hit_on(first) == 0
        assert await hit_on(first + random_prompt(9)) == 148
        for seed in range(4):
            await hit_on(random_prompt(127, seed))
        kv = pair.decode.engine.schedulers[0].kv
        kv.extend_keys(keys := [], first)
        assert kv.lookup.estimate_hit(keys) == 148 // 4
        assert await hit_on(first + random_prompt(10)) < 148


async def test_a_long_prompt_evicts_no_window_at_which_another_is_likely_to_resume(v4):
    shared = random_prompt(133)
    turn = shared + random_prompt(20)
    async with workers(
        v4.folder, prefill_workers=0, **SMALL_WINDOWS | {"max_running_requests": 6}
    ) as pair:
        reply = await pair.generate(generation(turn, 30))
        await pair.generate(generation(random_prompt(900), 1))
        prompts = {
            "its next turn": turn + reply.tokens + random_prompt(5),
            "another reply": turn + random_prompt(6),
            "a first fork": shared + random_prompt(40),
        }
        replies = {name: await pair.generate(generation(prompts[name], 1)) for name in prompts}
        await pair.generate(generation(random_prompt(900, seed=1), 1))
        prompts["a second fork"] = shared + random_prompt(7)
        replies["a second fork"] = await pair.generate(generation(prompts["a second fork"], 1))
    assert [reply.cached_tokens for reply in replies.values()] == [180, 152, 0, 132]
    for name, prompt in prompts.items():
        v4.judge.check(prompt, replies[name])


async def test_the_window_pool_does_not_cap_a_prompt(v4):
    prompt = random_prompt(700)
    async with workers(v4.folder, page_size=16, **SMALL_WINDOWS) as pair:
        reply = await pair.generate(generation(prompt))
        for worker in pair.workers:
            pools = worker.ranks[0].cache.pool_sizes
            assert max(size for group, size in pools.items() if group.window) * 16 < len(prompt) / 2
            assert worker.engine.context_length == 2048
    assert reply.stats.handed_off_tokens == len(prompt) - 1
    v4.judge.check(prompt, reply)


async def test_only_the_pages_inside_the_windows_cross(v4):
    width = TINY["head_dim"]
    index_width = TINY["index_head_dim"]
    # With 301 tokens computed, in pages of 4.
    values = {
        "three layers' windows, from token 276": 3 * 28 * width,
        "the last two groups of 4": 8 * 4 * (width + index_width),
        "the open group of 128, from token 256": 48 * 2 * width,
        "entries and index keys": 76 * (width + index_width),
        "entries of 128 tokens": 3 * width,
    }
    prompt = random_prompt(302)
    async with workers(v4.folder) as pair:
        v4.judge.check(prompt, await pair.generate(generation(prompt)))
        assert pair.decode.status.kv_bytes_received == 4 * sum(values.values())


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_algorithm": "EAGLE", "as_on_gpu": True},
        pytest.param({"speculative_algorithm": "EAGLE"}, marks=pytest.mark.release),
        pytest.param(
            {"speculative_algorithm": "NGRAM", "kv_cache_dtype": "fp8_e4m3"},
            marks=pytest.mark.release,
        ),
        pytest.param(
            {"speculative_algorithm": "EAGLE", "dtype": "bfloat16", "page_size": 16},
            marks=pytest.mark.release,
        ),
    ],
    ids=lambda flags: ",".join(map(str, flags.values())),
)
async def test_preemption_on_a_decode_worker_and_rejected_drafts_change_no_bit(flags, v4):
    """Each reply completes a group of 128, with drafts across its end."""
    samplings = [{"temperature": 5}, REPETITIVE, {"temperature": 5}, REPETITIVE]
    requests = [
        generation(random_prompt(100 + 7 * seed), 60, Sampling(seed=seed, **sampling))
        for seed, sampling in enumerate(samplings)
    ]
    async with workers(v4.folder, max_total_tokens=272, chunked_prefill_size=50, **flags) as pair:
        chains = record_drafts(pair.decode)
        replies = await pair.generate_together(requests)
        status = pair.decode.status
        for request, reply in zip(requests, replies, strict=True):
            assert answer(reply) == await cold_answer(pair, request)
    assert status.preemptions and status.kv_bytes_received
    assert 0 < status.accepted_tokens < status.draft_tokens
    if flags.keys().isdisjoint({"dtype", "kv_cache_dtype"}):
        for request, reply in zip(requests, replies, strict=True):
            v4.judge.check(request.prompt, reply)
        assert draft_error(v4.judge, chains, requests[2], replies[2]) < TOLERANCE


async def test_a_reply_that_fails_over_inside_a_group_goes_on_as_it_would_have(v4):
    request = generation(random_prompt(120), 20, Sampling(seed=1))
    async with workers(v4.folder, prefill_workers=0) as pair:
        whole = await pair.generate(request)
    async with workers(v4.folder) as pair:
        for sent in (6, 11):
            resumed = await pair.generate(replace(request, output=whole.tokens[:sent]))
            assert answer(resumed) == (whole.tokens[sent:], whole.logprobs[sent:])
            assert resumed.stats.handed_off_tokens


@pytest.mark.release
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
async def test_the_same_bits_with_any_page_size_chunk_and_layout(dtype, cache, random_model):
    folder = random_model("v4", 1).folder
    prompt = random_prompt(270)
    requests = [generation(prompt[:length], 6, prompt_logprobs=1) for length in (3, 126, 270)]
    common = {"dtype": dtype, "kv_cache_dtype": cache}
    dp = {"dp_size": 2, "enable_dp_attention": True}
    results = []
    for flags in (
        {"prefill_workers": 0},
        {"page_size": 1, "chunked_prefill_size": 37, "tp_size": 2},
        {"page_size": 16, "prefill_tp_size": 4, "attn_cp_size": 2, "decode_tp_size": 2, **dp},
        {"page_size": 256, "chunked_prefill_size": 129, "as_on_gpu": True},
    ):
        async with workers(folder, **common | flags) as pair:
            replies = await pair.generate_all(requests)
            replies.append(await pair.generate(generation([*prompt, 5, 6], 6)))
        assert replies[-1].cached_tokens >= 256 or "dp_size" in flags
        results.append([(*answer(reply), reply.prompt_logprobs) for reply in replies])
    assert all(result == results[0] for result in results)
