"""A rank that is ready has compiled all that any step needs, and keeps nothing else of that."""

import random
from dataclasses import replace

import pytest
import torch

from baton_core.generation import Sampling
from baton_core.network import LOOPBACK
from baton_engine.cache.groups import FULL
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.ranks.warmup import warm_up
from baton_engine.rehearsal.steps import set_up_for
from baton_engine.rehearsal.worker import MetaRank
from baton_engine.scheduling.plan import ReplicaPlan, Segment, StepPlan
from tests.support.workers import settings_for
from tools.random_checkpoint import PUBLISHED
from tools.rehearse import CP, DP, H200_BYTES, gpu_config

SHALLOW = PUBLISHED | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
STEPS = 16


def any_size(rng, most):
    """From 1 to `most`, with every magnitude as likely as another."""
    return min(int((most + 1) ** rng.random()), most)


def random_segments(rng, config, longest):
    rows = list(range(config.max_running))
    drafts = config.settings.draft_length
    segments, chunk = [], config.chunk_size
    for _ in range(rng.choice([0, 1, 1, 3])):
        length = any_size(rng, min(chunk // 3, longest))
        start = rng.choice([0, any_size(rng, longest - length)])
        segment = Segment(rows.pop(), [1] * length, start, next_token=1)
        if config.role == "decode" and rng.random() < 0.5:
            segment.next_token = None
        if length < 600:
            segment.prompt_logprobs = rng.choice([None, None, 0, 5])
        segments.append(segment)
    if config.role == "decode" and rng.random() < 0.7:
        context = any_size(rng, longest - drafts)
        for _ in range(any_size(rng, len(rows))):
            own = rng.randint(0, drafts)
            segments.append(Segment(rows.pop(), [1] * (1 + own), context, drafts=own))
    return segments


def random_plans(rng, config, cache):
    longest = config.context_length(cache.pages, cache.groups) - 1
    plan = StepPlan([])
    while not plan.computes:
        busy = rng.choice([1, config.layout.dp_size])
        replicas = [random_segments(rng, config, longest) for _ in range(busy)]
        replicas += [[]] * (config.layout.dp_size - busy)
        plan = StepPlan([ReplicaPlan(own) for own in rng.sample(replicas, len(replicas))])
    sampling = Sampling(temperature=rng.random(), top_k=3, frequency_penalty=rng.choice([0, 1]))
    set_ups = [set_up_for(own.segments, cache, sampling=sampling) for own in plan.replicas]
    for spec in (spec for own in set_ups for spec in own.sample_specs[:2]):
        spec.logprobs = rng.choice([None, 0, 20])
    return StepPlan(set_ups), plan


@pytest.mark.parametrize(
    ("role", "flags", "rank"),
    [
        ("decode", DP | {"cuda_graph_max_bs": 2}, 2),
        ("prefill", CP, 7),
        ("decode", {"tp_size": 8, "max_running_requests": 40, "cuda_graph_max_bs": 2}, 1),
    ],
    ids=["DP", "CP", "TP"],
)
def test_no_step_needs_a_variant_that_is_not_ready(role, flags, rank):
    config = gpu_config(SHALLOW, role, flags)
    meta = MetaRank(config, rank, H200_BYTES, 90)
    rng = random.Random(0)
    steps = {index: meta.run(*random_plans(rng, config, meta.cache)) for index in range(STEPS)}
    assert meta.summary(steps).late_variants == set()
    assert len({variant for trace in steps.values() for variant in trace.triton_launches}) > 40
    assert {trace.graphs for trace in steps.values()} == ({0, 2} if role == "decode" else {0})


@torch.inference_mode()
def test_warming_up_writes_to_no_page_and_counts_no_token(v32):
    flags = {"speculative_algorithm": "EAGLE", "context_length": 64, "max_running_requests": 2}
    config, ops = preflight(
        settings_for(v32, enable_expert_distribution_metrics=True, **flags), "decode"
    )
    topology = config.topology(0)
    rank = load_rank(
        replace(config, chunk_size=40), open_checkpoint(config), ops, topology, LOOPBACK
    )
    cache, pages = rank.cache, list(range(rank.cache.pages))
    cache.write_pages(pages, cache.shard, torch.ones_like(cache.read_pages(pages, cache.shard)))

    warm_up(rank.config, topology, rank.model, cache, positions=67)
    assert (cache.read_pages(pages, cache.shard) == 1).all()
    assert cache.read_pages([cache.spare_page(FULL)], cache.shard).any()
    counts = rank.model.expert_counts.values()
    assert counts and not any(each.any() for each in counts)
