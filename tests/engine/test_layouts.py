"""Wide and unequal layouts, with ranks on threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton_core.errors import StartupError
from baton_core.generation import Sampling
from baton_engine.models.experts import ExpertExchange
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from tests.support.checkpoints import OTHER_SHAPE, random_prompt, write_v32
from tests.support.drafts import draft_error, record_drafts
from tests.support.oracle import TOLERANCE, oracle
from tests.support.threads import ThreadGroup, ThreadGroups
from tests.support.workers import generation, settings_for, workers

EAGLE = {"speculative_algorithm": "EAGLE"}
DP_DEPLOYMENT = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, **EAGLE}
CP_DEPLOYMENT = {
    "tp_size": 8,
    "attn_cp_size": 8,
    "enable_nsa_prefill_context_parallel": True,
    "page_size": 64,
    **EAGLE,
}
TWO_NODES = {"nnodes": 2, "dist_init_addr": "127.0.0.1:1"}  # threads do not meet there


@pytest.fixture(scope="module")
def wide_v32(tmp_path_factory):
    shape = {"num_attention_heads": 16, "n_routed_experts": 32, "n_group": 8}
    depth = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    return write_v32(tmp_path_factory.mktemp("wide_v32"), **OTHER_SHAPE | shape | depth)


@pytest.fixture
def calls(monkeypatch):
    """The names of the watched methods that were called."""
    called = set()

    def watch(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: called.add(name) or method(*args))

    watch(ThreadGroup, "all_reduce_")
    watch(ExpertExchange, "dispatch")
    watch(ExpertExchange, "broadcast")
    return called


async def check_batch(model, lengths, **flags):
    requests = [
        generation(
            random_prompt(length), 6, Sampling(temperature=4, seed=length), prompt_logprobs=1
        )
        for length in lengths
    ]
    async with workers(model, **flags) as pair:
        chains = record_drafts(pair.decode)
        replies = await pair.generate_all(requests)
        if pair.prefill:
            assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received > 0
    for request, reply in zip(requests, replies, strict=True):
        oracle(model).check(request.prompt, reply)
        if "speculative_algorithm" in flags:
            assert draft_error(oracle(model), chains, request, reply) < TOLERANCE
    return [(reply.tokens, reply.logprobs, reply.prompt_logprobs) for reply in replies]


@pytest.mark.parametrize("prefill_workers", [1, 0])
@pytest.mark.parametrize("deployment", [DP_DEPLOYMENT, CP_DEPLOYMENT], ids=["dp", "cp"])
async def test_both_deployments_at_width_8(deployment, prefill_workers, other_v32):
    """Prompts of 3 and 5 tokens leave most context-parallel ranks with none of their tokens."""
    await check_batch(other_v32, [3, 5, 14, 131], prefill_workers=prefill_workers, **deployment)


async def test_sixteen_replicas_on_two_nodes_give_the_bits_of_one_rank(
    wide_v32, calls, monkeypatch
):
    alone = await check_batch(wide_v32, [3, 45], prefill_workers=0, **EAGLE)
    monkeypatch.setattr("baton_engine.models.experts.layer.SLICE_TOKENS", 20)
    flags = DP_DEPLOYMENT | TWO_NODES | {"tp_size": 16, "dp_size": 16, "prefill_workers": 0}
    assert await check_batch(wide_v32, [3, 45], ep_num_redundant_experts=16, **flags) == alone
    assert calls == {"dispatch", "broadcast"}


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("wide_v32", {"tp_size": 16, **TWO_NODES, **EAGLE}),
        ("other_v32", {"tp_size": 8, **EAGLE}),
        ("granite", {"tp_size": 4, "ep_num_redundant_experts": 4}),
        ("llama", {"tp_size": 2}),
    ],
)
async def test_row_parallel_layers_need_no_expert_exchange(model, flags, calls, request):
    folder = request.getfixturevalue(model)
    await check_batch(folder, [2, 30], prefill_workers=0, collectives="fast", **flags)
    assert calls == {"all_reduce_"}


async def test_row_parallel_layers_within_replicas(other_v32, calls):
    flags = {"tp_size": 8, "dp_size": 2, "enable_dp_attention": True, "attn_cp_size": 2}
    await check_batch(other_v32, [1, 70], prefill_workers=0, collectives="fast", **flags, **EAGLE)
    assert calls == {"all_reduce_", "dispatch", "broadcast"}


async def test_replicas_that_split_both_tokens_and_heads(other_v32):
    flags = {"tp_size": 8, "dp_size": 2, "enable_dp_attention": True, "attn_cp_size": 2}
    await check_batch(other_v32, [1, 30, 47], prefill_workers=0, **flags, **EAGLE)


async def test_a_width_that_is_no_power_of_two(other_v32):
    await check_batch(
        other_v32, [2, 40], prefill_tp_size=3, attn_cp_size=3, decode_tp_size=2, **EAGLE
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"prefill_tp_size": 4, "decode_tp_size": 2},
        {"prefill_tp_size": 1, "decode_tp_size": 4},
        {"prefill_tp_size": 2, "decode_tp_size": 8},  # more ranks than key heads
        {"prefill_tp_size": 8, "decode_tp_size": 1},
        {"tp_size": 4, "attn_cp_size": 2, "dp_size": 2, "enable_dp_attention": True},
    ],
    ids=lambda flags: ",".join(f"{name}={value}" for name, value in flags.items()),
)
async def test_the_hand_off_reshards_a_cache_that_is_split_by_head(flags, granite):
    await check_batch(granite, [2, 19, 50], **flags)


async def test_context_parallel_prefix_hit_with_an_odd_remainder(v32):
    flags = {"tp_size": 4, "attn_cp_size": 4, "prefill_workers": 0, **EAGLE}
    prefix = random_prompt(33)
    async with workers(v32, **flags) as pair:
        await pair.generate(generation(prefix, 1))
        for extra in (1, 2, 6):
            prompt = prefix + random_prompt(extra)
            reply = await pair.generate(generation(prompt))
            assert reply.cached_tokens == 32
            oracle(v32).check(prompt, reply)


async def test_each_rank_holds_only_its_shard(other_v32):
    async with workers(other_v32, prefill_workers=0, tp_size=4) as pair:
        for rank in pair.decode.ranks:
            layer = rank.model.layers[-1]
            assert layer.mlp.experts.matrices[0].shape[0] == 24 // 4
            assert layer.self_attn.v_b_proj.shape[0] == 8 // 4


def test_nodes_that_place_the_experts_differently_are_refused(v32):
    config, ops = preflight(settings_for(v32, tp_size=2), "decode")
    reversed_slots = {layer: slots[::-1] for layer, slots in config.expert_slots.items()}
    configs, groups = [config, replace(config, expert_slots=reversed_slots)], ThreadGroups()

    def load(rank):
        topology = config.topology(rank, groups.connect(rank))
        with pytest.raises(StartupError, match="differ in --init-expert-location"):
            load_rank(configs[rank], open_checkpoint(config), ops, topology, "127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(load, range(2)))
