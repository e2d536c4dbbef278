"""A request that computes NaN beside one that does not, through the Triton ops."""

from dataclasses import replace

import pytest
import torch

from baton_core.generation import Sampling
from baton_core.network import LOOPBACK
from baton_engine.distributed.topology import Topology
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.scheduling.plan import PageUpdate, ReplicaPlan, SampleSpec, Segment, StepPlan
from baton_kernels.gpu import TritonOps
from tests.support.checkpoints import VOCAB
from tests.support.damage import BAD, damaged
from tests.support.oracle import TOLERANCE
from tests.support.workers import settings_for


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
@pytest.mark.parametrize("model", ["small_v32", "llama"])
def test_only_the_segments_with_nan_are_marked(model, with_oracle, tmp_path, device):
    sound, oracle = with_oracle(model)
    flags = {"device": device.type, "speculative_algorithm": "NGRAM", "context_length": 16}
    settings = settings_for(damaged(sound, tmp_path / "damaged"), **flags)
    config = replace(preflight(settings, "decode")[0], graph_batch_sizes=(2,), chunk_size=1)
    ops, topology = TritonOps(torch.float32, device), Topology.build(config.layout, 0)
    rank = load_rank(config, open_checkpoint(config), ops, topology, LOOPBACK)

    filtered = SampleSpec(1, Sampling(top_k=9, top_p=0.9, min_p=0.01), logprobs=2)
    greedy = [SampleSpec(row, Sampling(temperature=0), logprobs=0) for row in (0, 2)]
    pages = [PageUpdate(row, 0, 0, [row]) for row in range(3)]
    rank.lead(StepPlan([ReplicaPlan(page_updates=pages, sample_specs=[filtered, *greedy])]))

    def step(*segments):
        [[report]] = rank.lead(StepPlan([ReplicaPlan(list(segments))]))
        return report.outputs

    chunk, failed, _ = step(
        Segment(0, [5, BAD, 6], 0, next_token=7),
        Segment(1, [BAD], 0),
        Segment(2, [5, 6, 7], 0, next_token=8),
    )
    assert not chunk.is_finite and not failed.is_finite
    assert 0 <= failed.tokens[0] < VOCAB  # a step that is already launched will embed it

    # Both are padded past the end of their pages.
    failed, innocent = step(Segment(0, [7], 3), Segment(2, [8], 3))
    assert innocent.is_finite and not failed.is_finite
    wanted, _ = oracle.logprobs([5, 6, 7, 8, *innocent.tokens])
    assert abs(innocent.logprobs[0].logprob - wanted[-1]) < TOLERANCE
