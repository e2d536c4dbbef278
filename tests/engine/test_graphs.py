"""The padded step that CUDA graphs capture, and planning ahead of it, on the CPU."""

import asyncio
from dataclasses import replace

import pytest
import torch

from baton_core.generation import Sampling
from baton_core.network import LOOPBACK
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Group, Topology
from baton_engine.ranks.rank import Rank
from baton_engine.rehearsal.steps import set_up_for
from baton_engine.scheduling.plan import SampleSpec, Segment, StepPlan
from baton_engine.step import graphs
from baton_engine.step.graphs import GraphRunner, batch_sizes, paddings
from baton_engine.step.inputs import StepShape
from tests.support.checkpoints import random_prompt
from tests.support.drafts import record_drafts
from tests.support.workers import generation, settings_for, workers

EAGLE = {"speculative_algorithm": "EAGLE"}
DP = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("granite", {}),
        ("granite", {"tp_size": 2, "speculative_algorithm": "NGRAM"}),
        ("v32", {"page_size": 1, **EAGLE}),
        ("v32", {"max_total_tokens": 100, **EAGLE}),  # preempts steps that are under way
        ("v32", {"kv_cache_dtype": "fp8_e4m3", **DP, **EAGLE}),
    ],
)
async def test_results_are_those_of_ordinary_steps(model, flags, request, monkeypatch):
    folder, padded = request.getfixturevalue(model), []
    forward = GraphRunner.forward
    monkeypatch.setattr(
        GraphRunner, "forward", lambda step, parts: padded.append(parts) or forward(step, parts)
    )
    sampling = {"temperature": 5, "logit_bias": {7: 12, 8: 12}}
    requests = [
        generation(random_prompt(3 + 7 * i), 40 - 3 * i, Sampling(seed=i, **sampling))
        for i in range(6)
    ]
    requests[1] = replace(requests[1], stop_tokens=frozenset([8]))
    async with workers(folder, **flags) as pair:
        ordinary = await pair.generate_all(requests)
    async with workers(folder, as_on_gpu=True, **flags) as pair:
        cancelled = pair.call(generation([9], 90))
        replies = asyncio.ensure_future(pair.generate_all(requests))
        await cancelled.read()
        cancelled.cancel()
        for reply, expected in zip(await replies, ordinary, strict=True):
            assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
    assert len(padded) > 10
    carried = any(segment.is_carried for parts in padded for segment in parts)
    assert carried == (flags.get("speculative_algorithm") != "NGRAM")


@pytest.mark.parametrize(("model", "flags"), [("granite", {}), ("v32", DP | EAGLE)])
async def test_short_prompts_join_the_running_batch_in_its_graph(
    model, flags, request, monkeypatch
):
    folder, flags = request.getfixturevalue(model), flags | {"prefill_workers": 0}
    monkeypatch.setattr(graphs, "_PROMPT_ROOM", 24)
    requests = [
        generation(random_prompt(length), 6, Sampling(seed=length), prompt_logprobs=1)
        for length in (23, 22, 17, 21)
    ]
    async with workers(folder, **flags) as pair:
        ordinary_chains = record_drafts(pair.decode)
        ordinary = await pair.generate_all(requests)
    async with workers(folder, as_on_gpu=True, **flags) as pair:
        chains = record_drafts(pair.decode)
        monkeypatch.setattr(StepShape, "of", None)  # an eager step would call it
        replies = await pair.generate_together(requests)
    for reply, expected in zip(replies, ordinary, strict=True):
        assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
        assert reply.prompt_logprobs == expected.prompt_logprobs
    # The draft layer has cached each prompt token with its true successor.
    drafted = {(chain.seed, chain.known): chain.logits for chain in chains}
    assert bool(ordinary_chains) == (model == "v32")
    for chain in ordinary_chains:
        assert torch.equal(drafted[chain.seed, chain.known], chain.logits)

    computing = [plan for plan in pair.decode.plans if plan.computes]
    assert all(plan.overlaps for plan in computing)
    steps = [own.segments for plan in computing for own in plan.replicas]
    assert any(
        any(each.is_carried for each in own) and any(len(each.tokens) > 4 for each in own)
        for own in steps
    )
    assert any(not each.samples for own in steps for each in own)  # a prompt took two steps


class ShapeGroup(Group):
    def all_gather(self, x):
        return x.new_empty(self.size, *x.shape)

    def all_to_all(self, x, sent, received):
        assert sum(sent) == len(x)
        return x.new_empty(sum(received), *x.shape[1:])


@pytest.mark.parametrize("flags", [{}, DP, {"tp_size": 4, "attn_cp_size": 2, "prefill_workers": 0}])
def test_a_step_reads_no_value_on_the_host_until_it_is_finished(fp8_v32, flags, monkeypatch):
    """Meta tensors have no values, so any read of one raises. These are the GPU's own ops."""
    from baton_kernels.gpu import TritonOps
    from baton_kernels.gpu.target import Target

    launches = []
    monkeypatch.setattr(
        Target, "launch", lambda _, kernel, grid, *a, **k: launches.append((kernel, grid))
    )
    for module in ("runner", "logprobs"):
        monkeypatch.setattr(f"baton_engine.step.{module}.download", lambda tensor: tensor)
    settings = settings_for(fp8_v32, dtype="bfloat16", context_length=64, **EAGLE, **flags)
    config = replace(EngineConfig.read(fp8_v32, settings, "decode"), graph_batch_sizes=(4,))
    ops, outline = (
        TritonOps(torch.bfloat16, "meta", Target(90, 132)),
        config.published_layout(),
    )
    topology = Topology.build(config.layout, 0, lambda members: ShapeGroup(0, len(members)))
    model = config.load(outline, ops, topology, lambda nbytes: None)
    cache = KVCache(config.inventory(outline, ops).cache, 32, 4, ops)
    runner = Rank(config, topology, model, cache, LOOPBACK).runner

    plain = SampleSpec(0, Sampling())
    sampling = Sampling(presence_penalty=1, repetition_penalty=2, logit_bias={3: 1})
    processed = SampleSpec(1, sampling, prompt=[5], output=[4])
    processed.stop_tokens, processed.earliest_stop = frozenset([1]), 99

    def start(*segments):
        own = set_up_for(list(segments), cache)
        own.sample_specs = [plain, processed]
        own.segments = list(segments)
        launches.clear()
        with torch.inference_mode():
            runner.update(own)
            step = runner.forward(StepPlan([own] * config.layout.dp_size), own.segments)
            step.sample({1: [b"\xff" * 64] * 2})
        return step.finish, list(launches)

    _, alone = start(Segment(0, [5], 2))
    _, together = start(
        Segment(1, [5, 6], 40, drafts=1), Segment(0, [0] * 4, 9, drafts=3, is_carried=True)
    )
    _, prompt = start(Segment(0, [5] * 9, 0, next_token=1), Segment(1, [5], 40))
    assert alone == together == prompt and len(alone) > 100  # so one graph serves them all

    processed.logprobs = 2
    finish, _ = start(
        Segment(0, list(range(14)), 16, next_token=1, prompt_logprobs=1),  # too few to be routed
        Segment(1, [5, 6], 3, drafts=1),
    )
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        finish()


def test_batch_sizes_reach_the_limit_with_little_padding():
    assert batch_sizes(1) == (1,)
    assert batch_sizes(75) == (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 75)


@pytest.mark.parametrize("width", [1, 4])
def test_the_largest_graph_holds_a_full_batch_whose_prompts_fill_their_room(width):
    *smaller, largest = paddings(batch_sizes(32), width, chunk_size=2048, spare_row=32)
    assert max(padding.samples for padding in smaller) == largest.samples == 32
    for prompts in ([256], [5] * 24 + [17] * 8, [9] * 28):
        lengths = prompts + [width] * (32 - len(prompts))
        rows = sum(largest.rows_for(Segment(0, [0] * length, 0)) for length in lengths)
        assert 32 < rows <= largest.rows
