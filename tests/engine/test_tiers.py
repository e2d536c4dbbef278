"""A prefix that comes back from host memory or from disk gives the bits of a cold one."""

import asyncio
import random
import shutil
from dataclasses import replace

import pytest
from grpc.aio import AioRpcError
from tokenizers import Tokenizer

from baton_core.generation import Caller, Sampling, Switches
from baton_engine.cache.storage import KVCache
from baton_engine.scheduling.pages import SESSION_SECONDS, PagePool
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.layouts import NARROW_LAYOUTS
from tests.support.tiers import (
    HOST,
    assert_no_slot_is_held,
    disk,
    flush,
    hits,
    page_files,
    until_written,
)
from tests.support.waiting import eventually
from tests.support.workers import generation, workers
from tools.recall_model.task import draw_case

ALONE = {"prefill_workers": 0}
EAGLE = {"speculative_algorithm": "EAGLE"}
TWO_NODES = {"nnodes": 2, "dist_init_addr": "127.0.0.1:1", **ALONE}
NOISY = Sampling(temperature=5, seed=3)  # which gets a random model's drafts accepted
COLD = Switches(prefix_cache=False)
PROMPT = random_prompt(150, 1)  # past V4's first group of 128
HIT = 148


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A tiny model computes faster than a busy machine reads."""
    monkeypatch.setattr("baton_engine.connector.prefetch.LEAST_PATIENCE_SECONDS", 60)


@pytest.fixture(params=["v32-mtp-fp8", "v4", "granite", "mistral"])
def model(request, random_model):
    """A folder, and its flags."""
    if request.param == "v32-mtp-fp8":
        return request.getfixturevalue("v32"), EAGLE | {"kv_cache_dtype": "fp8_e4m3"}
    if request.param == "v4":
        return random_model("v4", 0).folder, EAGLE
    return request.getfixturevalue(request.param), {}


def answer(reply):
    return reply.tokens, reply.logprobs, reply.stats.accepted_tokens, reply.stats.verify_steps


async def check_restored(pair, prompt=PROMPT, cached=HIT):
    request = generation(prompt, 12, NOISY)
    warm = await pair.generate(request)
    assert warm.cached_tokens == cached
    assert answer(warm) == answer(await pair.generate(replace(request, switches=COLD)))
    return warm


async def push_out(pair, count):
    for seed in range(count):
        await until_written(pair)
        await pair.generate(generation(random_prompt(150, 100 + seed), 1))
    await until_written(pair)


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_other_prompts_evict_a_prefix_to_a_tier_from_which_it_returns(model, tier, tmp_path):
    folder, flags = model
    tiers = HOST if tier == "host" else disk(tmp_path, hicache_ratio=1)
    async with workers(folder, max_total_tokens=176, **ALONE | flags | tiers) as pair:
        await pair.generate(generation(PROMPT, 1))
        await push_out(pair, 7 if "mistral" in str(folder) else 2)
        warm = await check_restored(pair)
        assert getattr(warm.stats, f"{tier}_tokens") == hits(pair, tier) == HIT
        await assert_no_slot_is_held(pair)


async def test_a_restart_with_another_layout_starts_warm(model, tmp_path):
    folder, flags = model
    flags = flags | disk(tmp_path)
    async with workers(folder, **ALONE | flags | {"tp_size": 2}) as pair:
        reply = await pair.generate(generation(PROMPT, 20, NOISY))
        await until_written(pair)
    for layout in ALONE, NARROW_LAYOUTS["unequal"].flags:
        async with workers(folder, **flags | layout) as pair:
            # The next turn also finds what was generated.
            warm = await check_restored(pair, [*PROMPT, *reply.tokens, 5 + len(layout), 6], 168)
            assert warm.stats.disk_tokens == 168
            await flush(pair, "device", "host")
            await check_restored(pair)


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 4, "attn_cp_size": 2}])
async def test_nodes_write_and_read_the_heads_that_they_hold(granite, layout, tmp_path):
    split = TWO_NODES | layout
    for writer, reader in (split, ALONE), (ALONE, split):
        flags = disk(tmp_path / str(writer is split))
        async with workers(granite, **flags | writer) as pair:
            await pair.generate(generation(PROMPT, 1))
            await until_written(pair)
        async with workers(granite, **flags | reader) as pair:
            await check_restored(pair)
            assert hits(pair, "disk") == HIT and not pair.decode.status.disk_errors


async def test_the_trained_models_acceptance_survives_every_tier(tmp_path):
    tokenizer = Tokenizer.from_file(str(RECALL / "tokenizer.json"))
    cases = [draw_case(seed, thinking=seed % 2 == 0) for seed in range(8)]
    prompts = [tokenizer.encode(case.prompt, add_special_tokens=False).ids for case in cases]
    requests = [generation(prompt, 40, stop_tokens=frozenset([1])) for prompt in prompts]
    flags = EAGLE | disk(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8_e4m3")
    flags["max_total_tokens"] = 8192

    async def check(pair, tier):
        before = hits(pair, tier)
        replies = [await pair.generate(request) for request in requests]
        assert list(map(answer, replies)) == list(map(answer, cold))
        assert [reply.cached_tokens for reply in replies] == [(len(p) - 1) & ~3 for p in prompts]
        assert hits(pair, tier) - before > sum(map(len, prompts)) / 4  # they share a beginning

    async with workers(RECALL, **flags | ALONE) as pair:
        cold = await pair.generate_all(requests)
        status = pair.decode.status
        assert 1 + status.accepted_tokens / status.verify_steps >= 2.5
        await flush(pair, "device")
        await check(pair, "host")
        await flush(pair, "device", "host")
        await check(pair, "disk")
    async with workers(RECALL, **flags | {"tp_size": 2, "attn_cp_size": 2}) as pair:
        await check(pair, "disk")


async def test_a_tier_gives_what_it_has_and_a_prefill_worker_only_the_rest(model, tmp_path):
    """The prefill worker never saw the generated tokens, but the shared folder has their pages."""
    folder, flags = model
    async with workers(folder, **flags | disk(tmp_path)) as pair:
        reply = await pair.generate(generation(PROMPT, 43, NOISY))
        await flush(pair, "device")
        computed = pair.prefill.status.computed_tokens
        second = [*PROMPT, *reply.tokens, *random_prompt(40, 2)]
        warm = await pair.generate(generation(second, 12, NOISY))
        assert warm.cached_tokens == warm.stats.host_tokens == 192
        assert warm.stats.handed_off_tokens == 40
        assert pair.prefill.status.computed_tokens - computed == 40
        assert pair.prefill.status.tier_hit_tokens["disk"] > 0
        cold = await pair.generate(generation(second, 12, NOISY, switches=COLD))
        assert answer(warm) == answer(cold)


async def test_replicated_buffers_are_kept_once_and_replicas_share_them(v32):
    async with workers(v32, **ALONE | HOST) as pair:
        one_rank = pair.decode.status.tier_capacity_bytes["host"]
    layout = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
    async with workers(v32, **ALONE | HOST | layout) as pair:
        assert pair.decode.status.tier_capacity_bytes["host"] == 2 * one_rank  # for two replicas
        await pair.generate(generation(PROMPT, 1))
        await flush(pair, "device")
        first, *others = [rank.tiers.slots[0] for rank in pair.decode.ranks]
        assert first.any() and all((first == each).all() for each in others)
        replies = await pair.generate_together([generation(PROMPT, 2)] * 2)
        assert {reply.stats.dp_rank for reply in replies} == {0, 1}
        assert [reply.stats.host_tokens for reply in replies] == [HIT, HIT]


async def test_copies_go_in_slices_beside_the_steps(granite, monkeypatch):
    for module in "copier", "limits":
        monkeypatch.setattr(f"baton_engine.tiers.{module}.SLICE_BYTES", 1)
    async with workers(granite, **ALONE | HOST) as pair:
        await pair.generate(generation(PROMPT, 1))
        await flush(pair, "device")
        assert sum(bool(plan.replicas[0].saves) for plan in pair.decode.plans) >= 3
        pair.decode.commands.clear()
        bystander = generation(random_prompt(5), 30)
        await pair.generate_together([bystander, generation(PROMPT, 1)])
        plans = [plan.replicas[0] for plan in pair.decode.plans]
        start = next(i for i, plan in enumerate(plans) if plan.restores)
        end = next(i for i, plan in enumerate(plans) if plan.ended_recvs)
        assert end - start >= 2 and all(plan.segments for plan in plans[start:end])


async def test_an_idle_worker_restores_through_three_buffers(granite, monkeypatch, tmp_path):
    """Each further one would cost a restarted worker its page faults."""
    for module in "copier", "limits":
        monkeypatch.setattr(f"baton_engine.tiers.{module}.SLICE_BYTES", 1)
    for _ in range(2):
        async with workers(granite, **ALONE | disk(tmp_path)) as pair:
            reply = await pair.generate(generation(PROMPT, 1))
            await until_written(pair)
    assert reply.stats.disk_tokens == HIT
    assert len(pair.decode.ranks[0].tiers.copier._free) == 3


@pytest.mark.parametrize("as_on_gpu", [False, True], ids=["in-turn", "overlapped"])
async def test_random_traffic_through_small_tiers_changes_no_bit(model, as_on_gpu, tmp_path):
    folder, flags = model
    rng = random.Random(0)
    histories = [random_prompt(rng.randrange(20, 60), seed) for seed in range(6)]
    told = []

    async def converse(pair, history):
        for _ in range(3):
            request = generation(list(history), rng.randrange(1, 9), NOISY)
            leaving = asyncio.create_task(pair.generate(request))
            await asyncio.sleep(rng.uniform(0, 0.02))
            leaving.cancel()
            told.append((request, await pair.generate(request)))
            history += told[-1][1].tokens + random_prompt(rng.randrange(1, 9))

    flags = flags | disk(tmp_path, hicache_ratio=1.5, max_total_tokens=128, min_handoff_tokens=12)
    async with workers(folder, as_on_gpu=as_on_gpu, chunked_prefill_size=32, **flags) as pair:
        await asyncio.gather(*(converse(pair, history) for history in histories))
        assert hits(pair, "host") + hits(pair, "disk") > 100
        await assert_no_slot_is_held(pair)
        for request, reply in told:
            cold = await pair.generate(replace(request, switches=replace(COLD, handoff=False)))
            assert (reply.tokens, reply.logprobs) == (cold.tokens, cold.logprobs)


async def test_a_queue_larger_than_the_host_tier_still_hits_on_disk(granite, tmp_path):
    requests = [generation(random_prompt(101, seed), 4) for seed in range(8)]
    flags = disk(tmp_path, max_total_tokens=128, max_running_requests=1)
    async with workers(granite, **ALONE | flags) as pair:
        for request in requests:
            await pair.generate(request)
            await until_written(pair)
        replies = await pair.generate_all(requests)
        assert [reply.cached_tokens for reply in replies] == [100] * 8


async def test_another_salt_misses_in_every_tier(granite, tmp_path):
    def salted(salt):
        return generation(PROMPT, 1, caller=Caller(cache_salt=salt))

    async with workers(granite, **disk(tmp_path)) as pair:
        await pair.generate(salted(b"first"))
        for number, gone in enumerate([(), ("device",), ("device", "host")]):
            await flush(pair, *gone)
            computed = pair.prefill.status.computed_tokens
            assert (await pair.generate(salted(bytes(number)))).cached_tokens == 0
            assert pair.prefill.status.computed_tokens - computed == len(PROMPT) - 1
            assert (await pair.generate(salted(b"first"))).cached_tokens == HIT


async def test_files_serve_only_the_same_weights_cache_format_and_draft_layer(v32, tmp_path):
    changes = [{}, EAGLE, {"kv_cache_dtype": "fp8_e4m3"}, {"dtype": "bfloat16"}, {"page_size": 8}]
    retrained = damaged_copy(v32, tmp_path / "retrained")
    for model, flags in [(v32, change) for change in changes] + [(retrained, {})]:
        async with workers(model, **ALONE | disk(tmp_path / "kv") | flags) as pair:
            assert (await pair.generate(generation(PROMPT, 1))).cached_tokens == 0
            await until_written(pair)
    async with workers(v32, **ALONE | disk(tmp_path / "kv")) as pair:
        await check_restored(pair)
        before = len(page_files(tmp_path / "kv"))
        await flush(pair, "device", "host", "disk")
        assert 0 < len(page_files(tmp_path / "kv")) <= before - HIT // 4  # the others' stay
        assert (await pair.generate(generation(PROMPT, 1))).cached_tokens == 0


def damaged_copy(source, folder):
    """One bit of one weight differs."""
    shutil.copytree(source, folder)
    weights = next(folder.glob("*.safetensors"))
    data = bytearray(weights.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    weights.write_bytes(data)
    return folder


async def test_pages_that_gave_nan_leave_every_tier(granite, tmp_path, monkeypatch):
    async with workers(granite, **ALONE | disk(tmp_path)) as pair:
        await pair.generate(generation(PROMPT, 1))
        await flush(pair, "device")
        write = KVCache.write_pages
        with monkeypatch.context() as patch, pytest.raises(AioRpcError, match="NaN"):
            patch.setattr(KVCache, "write_pages", lambda *given: write(*given[:3], given[3] | 0xFF))
            await pair.generate(generation(PROMPT, 1))
        await eventually(lambda: not page_files(tmp_path))
        await check_restored(pair, cached=0)


def test_eviction_favours_a_live_session_until_it_has_been_idle(monkeypatch):
    now = 0
    monkeypatch.setattr("baton_engine.scheduling.pages.time.monotonic", lambda: now)
    pool = PagePool(2)

    def use(key, **options):
        (page,) = pool.acquire(0, [pool[key]]) if key in pool else pool.acquire(1)
        pool.publish(page, key)
        pool.release([page], **options)

    use(b"session", in_session=True)
    use(b"session")  # by a request that only shares it
    for now in range(1, 4):
        use(b"%d" % now)
    assert b"session" in pool and b"2" not in pool
    for now in SESSION_SECONDS + 1, SESSION_SECONDS + 2:
        use(b"%d" % now)
    assert b"session" not in pool


async def test_a_sessions_pages_outlast_newer_ones_in_the_host_tier(granite):
    plain = random_prompt(150, 2)
    flags = HOST | {"hicache_ratio": 3, "max_total_tokens": 152}
    async with workers(granite, **ALONE | flags) as pair:
        await pair.generate(generation(PROMPT, 1, caller=Caller(in_session=True)))
        await pair.generate(generation(plain, 1))
        await push_out(pair, 4)
        assert (await pair.generate(generation(PROMPT, 1))).stats.host_tokens == HIT
        assert (await pair.generate(generation(plain, 1))).cached_tokens == 0
