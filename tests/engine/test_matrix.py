"""Every combination of features gives the model's own answers.

By default this runs a seeded set of cases in which every pair of choices meets at least once.
`BATON_TEST_MATRIX=full` runs the whole product.
"""

import itertools
import os
import random
from dataclasses import astuple, replace

import pytest
import torch

from baton_core.generation import TIERS, Sampling
from baton_engine.models.registry import family_of
from baton_engine.step.graphs import GraphRunner
from tests.support.checkpoints import TOPK, random_prompt
from tests.support.drafts import draft_error, record_drafts
from tests.support.layouts import NARROW_LAYOUTS
from tests.support.oracle import TOLERANCE, oracle
from tests.support.quantised import RECIPES, write_quantised
from tests.support.random_models import RANDOM_MODELS
from tests.support.tiers import HOST, disk, flush, hits
from tests.support.workers import generation, workers

FACTORS = {
    "layout": {name: layouts.flags for name, layouts in NARROW_LAYOUTS.items()},
    # Between them, the two recipes have every encoding. `test_weight_formats.py` has the others.
    "weights": {"unquantised": {}, "awq": {}, "compressed-mixture": {}},
    "experts": {"in-order": {}, "redundant": {"ep_num_redundant_experts": 4}},
    "speculation": {
        "plain": {},
        "eagle": {"speculative_algorithm": "EAGLE"},
        "ngram": {"speculative_algorithm": "NGRAM"},
    },
    "cache": {"float32": {}, "fp8": {"kv_cache_dtype": "fp8_e4m3"}},
    "chunking": {"whole": {"chunked_prefill_size": -1}, "chunked": {"chunked_prefill_size": 13}},
    "prefix": {"cold": {}, "hit": {}, "host": HOST, "disk": disk(None)},
    # Room for one request to finish, or for two to start.
    "preemption": {"roomy": {}, "preempted": {"max_total_tokens": 80}},
    "batch": {"alone": {}, "mixed": {}},
    "steps": {"ordinary": {}, "padded+overlapped": {"as_on_gpu": True}},
}

# Random weights never guess their own next token. Noise that swamps the logits is shared with the
# draft layer, and a vocabulary of three repeats itself, so these two get drafts accepted.
NOISY = {"temperature": 5, "frequency_penalty": 0.5}
REPETITIVE = {"logit_bias": {7: 20, 8: 20}, "presence_penalty": 0.3, "top_p": 0.95}
PREFIX = random_prompt(17)
GRAMMAR = "start: /[!-~]{22}/"  # it ends the output two tokens short of the limit
PRINTABLE = range(3, 97)


def requests_for(batch):
    """Under "alone", preemption needs rivals, so the same kind of request comes several times."""
    subject = [
        generation(PREFIX + random_prompt(TOPK - 10, seed), 24, Sampling(seed=seed, **sampling))
        for seed, sampling in enumerate([NOISY, REPETITIVE, NOISY, REPETITIVE, NOISY])
    ]
    subject[1:3] = [replace(request, grammar=GRAMMAR) for request in subject[1:3]]
    others = [
        generation(random_prompt(1), 9, Sampling(seed=10, temperature=0)),
        generation(random_prompt(3), 1, Sampling(seed=11), prompt_logprobs=1),
        generation(random_prompt(2 * TOPK + 1), 12, Sampling(seed=12, top_k=5), prompt_logprobs=0),
    ]
    return subject + (others if batch == "mixed" else [])


def cases():
    product = list(itertools.product(*FACTORS.values()))
    if os.environ.get("BATON_TEST_MATRIX") == "full":
        return product
    random.Random(0).shuffle(product)
    pairs = {case: set(itertools.combinations(case, 2)) for case in product}
    chosen, unmet = [], set().union(*pairs.values())
    while unmet:
        chosen.append(max(product, key=lambda case: len(pairs[case] & unmet)))
        unmet -= pairs[chosen[-1]]
    return chosen


CASES = cases()
_baselines = {}


@pytest.fixture(autouse=True)
def own_disk_tier(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("baton_engine.connector.prefetch.LEAST_PATIENCE_SECONDS", 60)


@pytest.fixture(scope="module")
def checkpoints(v32_with_bytes, tmp_path_factory):
    """For each choice of weights, a checkpoint, and the one on which transformers judges it."""
    return {"unquantised": (v32_with_bytes, v32_with_bytes)} | {
        name: write_quantised(v32_with_bytes, tmp_path_factory.mktemp(name), RECIPES[name])
        for name in FACTORS["weights"].keys() & RECIPES
    }


async def baseline(model, judge, cache, own_flags):
    """By seed: each request alone on a single rank, with no feature but the cache type."""
    if (model, cache) not in _baselines:
        flags = {"prefill_workers": 0, "disable_radix_cache": True} | FACTORS["cache"][cache]
        async with workers(model, **flags | own_flags) as pair:
            replies = {r.sampling.seed: await pair.generate(r) for r in requests_for("mixed")}
        if cache == "float32":
            for request in requests_for("mixed"):
                judge.check(request.prompt, replies[request.sampling.seed])
        _baselines[model, cache] = replies
    return _baselines[model, cache]


@pytest.mark.parametrize("case", CASES, ids="-".join)
async def test_combination(case, checkpoints, monkeypatch):
    weights = case[1]
    folder, twin = checkpoints[weights]
    rank = await check_case(case, folder, oracle(twin), monkeypatch, {})
    last_experts = rank.model.layers[-1].mlp.experts
    assert (last_experts.matrices[0].grouped is None) == (weights == "unquantised")
    assert (last_experts.slot_table is not None) == has_copies(rank)


@pytest.mark.release
@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("family", RANDOM_MODELS)
async def test_combination_in_another_family(family, case, random_model, monkeypatch):
    """The choice of weights picks one of its shapes. What it lacks gives way to another choice."""
    written = random_model(family, int(case[1] != "unquantised"))
    config = written.config
    stand_ins = {
        "eagle": None if config.draft_layers else "ngram",
        "redundant": None if config.expert_count else "in-order",
        "fp8": None if family_of(config).has_fp8_kv_cache else "float32",
    }
    case = [stand_ins.get(choice) or choice for choice in case]
    await check_case(case, written.folder, written.judge, monkeypatch, written.model.flags)


def has_copies(rank):
    return any(len(set(slots)) < len(slots) for slots in rank.config.expert_slots.values())


async def check_case(case, model, judge, monkeypatch, own_flags):
    """Returns the decode worker's first rank."""
    layout, _, experts, speculation, cache, chunking, prefix, preemption, batch, steps = case
    padded_steps, forward = [], GraphRunner.forward
    monkeypatch.setattr(
        GraphRunner, "forward", lambda *given: padded_steps.append(1) or forward(*given)
    )
    monkeypatch.setattr("baton_engine.worker.grammars.MASK_WAIT_SECONDS", 60)  # if the CPU is busy
    flags = {}
    for choices, choice in zip(FACTORS.values(), case, strict=True):
        flags |= choices[choice]
    requests, expected = requests_for(batch), await baseline(model, judge, cache, own_flags)

    async with workers(model, disable_radix_cache=prefix == "cold", **flags | own_flags) as pair:
        if prefix != "cold":
            await pair.generate(generation([*PREFIX, 5], 1, Sampling(seed=99)))
        if prefix in TIERS:
            await flush(pair, *TIERS[: TIERS.index(prefix)])
        chains = record_drafts(pair.decode)
        if (batch, preemption) == ("alone", "roomy"):
            # One repetitive request is too few to be sure that an n-gram is accepted.
            requests = requests[: 4 if speculation == "ngram" else 2]
            replies = [await pair.generate(request) for request in requests]
        else:
            replies = await pair.generate_together(requests)
        status = pair.decode.status

    # The CPU kernels give the same bits in every configuration, so the baseline's distance from
    # transformers is that of every case. Only an all-reduce rounds otherwise.
    for request, reply in zip(requests, replies, strict=True):
        wanted = expected[request.sampling.seed]
        assert reply.tokens == wanted.tokens
        if layout != "row-parallel":
            assert reply.logprobs == wanted.logprobs
            assert reply.prompt_logprobs == wanted.prompt_logprobs
        elif cache == "float32":
            judge.check(request.prompt, reply)
    if (speculation, cache) == ("eagle", "float32"):
        assert draft_error(judge, chains, requests[0], replies[0]) < TOLERANCE

    # Each feature was really at work.
    assert (status.kv_bytes_received > 0) == (pair.prefill is not None)
    assert (0 < status.accepted_tokens < status.draft_tokens) == (speculation != "plain")
    assert any(reply.cached_tokens for reply in replies) == (prefix != "cold")
    assert prefix not in TIERS or hits(pair, prefix) > 0
    assert (status.preemptions > 0) == (preemption == "preempted")
    assert [astuple(worker.engine.layout) for worker in pair.workers] == NARROW_LAYOUTS[
        layout
    ].grids
    topology = pair.decode.ranks[0].topology
    assert topology.all_reduces == (layout == "row-parallel")
    assert topology.across_nodes.size == (2 if layout == "two-nodes" else 1)
    assert has_copies(pair.decode.ranks[0]) == (experts == "redundant" and topology.world.size > 1)
    dtypes = {buffer.dtype for buffer in pair.decode.ranks[0].cache.shard}
    assert (torch.float8_e4m3fn in dtypes) == (cache == "fp8")
    longest = max(len(each.tokens) - each.drafts for each in pair.workers[0].segments)
    assert (longest > 13) == (chunking == "whole")
    together = max(sum(len(own.segments) for own in plan.replicas) for plan in pair.decode.plans)
    if (batch, preemption) != ("alone", "preempted"):  # those rivals may only ever take turns
        assert (together > 1) == (batch == "mixed")
    for request, reply in zip(requests, replies, strict=True):
        is_constrained = len(reply.tokens) == 22 and set(reply.tokens) <= set(PRINTABLE)
        assert is_constrained == (request.grammar is not None)

    # All the long requests have penalties, and some have a grammar. Neither may stop the overlap.
    assert bool(padded_steps) == (steps != "ordinary")
    decoding = [plan for plan in pair.decode.plans if plan.computes]
    overlaps = steps != "ordinary" and speculation != "ngram"
    assert {plan.overlaps for plan in decoding} == {overlaps}
    masked = [plan for plan in decoding if plan.awaits_masks]
    segments = [each for plan in masked for own in plan.replicas for each in own.segments]
    assert any(each.is_carried for each in segments) == overlaps
    return pair.decode.ranks[0]
