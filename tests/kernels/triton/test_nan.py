"""A request that computes NaN beside one that does not, through the Triton ops."""

from dataclasses import replace

import pytest
import torch

from baton_core.generation import Sampling
from baton_core.network import LOOPBACK
from baton_engine.distributed.topology import Topology
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.scheduling.plan import Draw, Plan, ReplicaPlan, Segment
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
    config = replace(preflight(settings, "decode")[0], fixed_batch_sizes=(2,))
    ops, topology = TritonOps(torch.float32, device), Topology.build(config.layout, 0)
    rank = load_rank(config, open_checkpoint(config), ops, topology, LOOPBACK)

    def step(*segments):
        [[report]] = rank.lead(Plan([ReplicaPlan(list(segments))]))
        return report.outcomes

    filtered = Draw(Sampling(top_k=9, top_p=0.9, min_p=0.01), logprobs=2)
    greedy = Draw(Sampling(temperature=0), logprobs=0)
    chunk, failed, _ = step(
        Segment([5, BAD, 6], 0, [0], next_token=7),
        Segment([BAD], 0, [1], draw=filtered),
        Segment([5, 6, 7], 0, [2], next_token=8),
    )
    assert not chunk.is_finite and not failed.is_finite
    assert 0 <= failed.tokens[0] < VOCAB  # a step that is already launched will embed it

    # Both are padded past the end of their pages.
    failed, innocent = step(Segment([7], 3, [0], draw=greedy), Segment([8], 3, [2], draw=greedy))
    assert innocent.is_finite and not failed.is_finite
    wanted, _ = oracle.logprobs([5, 6, 7, 8, *innocent.tokens])
    assert abs(innocent.logprobs[0].logprob - wanted[-1]) < TOLERANCE
