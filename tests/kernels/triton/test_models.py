"""Whole models through the Triton ops, against transformers."""

import pytest
import torch

from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Topology
from baton_engine.models.batch import Batch, BatchSize
from baton_engine.weights.sources import Checkpoint
from baton_kernels.gpu import TritonOps
from tests.support.checkpoints import random_prompt
from tests.support.oracle import TOLERANCE
from tests.support.workers import fill_with_nan, settings_for

PAGES = [5, 2, 7, 0, 3]


class Served:
    """One sequence on scattered pages, in a cache that starts full of NaN."""

    def __init__(self, folder, device, page_size=3, **flags):
        config = EngineConfig.read(folder, settings_for(folder, **flags), "decode")
        ops, checkpoint = TritonOps(torch.float32, device), Checkpoint(folder)
        self.topology = Topology.build(config.layout, 0)
        self.model = config.load(checkpoint, ops, self.topology, lambda nbytes: None)
        self.cache = KVCache(config.inventory(checkpoint.outline(), ops).cache, 8, page_size, ops)
        fill_with_nan(self.cache)

    def step(self, tokens, start):
        def tensor(values):
            return torch.tensor(values, dtype=torch.int32, device=self.cache.ops.device)

        end = start + len(tokens)
        tables = dict.fromkeys(self.cache.groups, tensor([PAGES]))
        positions, requests = tensor(range(start, end)), tensor([0] * len(tokens))
        size = BatchSize([len(tokens)], 1, end)
        batch = Batch.of(positions, requests, size, tables, self.cache, self.topology)
        return tensor(tokens), batch

    def check(self, oracle, prompt, prefilled):
        """A prompt chunk and then a decode step. Returns the final states."""
        steps = self.step(prompt[:prefilled], 0), self.step(prompt[prefilled:], prefilled)
        states = torch.cat([self.model(*step) for step in steps])
        assert_matches(self.model.logits(states), oracle.logits(prompt))
        return states


def assert_matches(logits, expected):
    assert (logits.cpu() - expected).abs().max() < TOLERANCE


def test_v32_and_its_draft_layer(with_oracle, device):
    folder, oracle = with_oracle("small_v32")
    served, prompt = Served(folder, device, speculative_algorithm="EAGLE"), random_prompt(14)
    states = served.check(oracle, prompt[:-1], prefilled=11)
    following, batch = served.step(prompt[1:], 0)
    drafted = served.model.logits(served.model.draft(following, states, batch)[-1:])
    assert_matches(drafted, oracle.draft_logits(prompt, [0]))


def test_granite(with_oracle, device):
    folder, oracle = with_oracle("granite")
    Served(folder, device).check(oracle, random_prompt(8), prefilled=7)


@pytest.mark.release
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "kimi_k25"])
def test_the_other_families(family, with_oracle, device):
    folder, oracle = with_oracle(family)
    Served(folder, device).check(oracle, random_prompt(5), prefilled=4)


@pytest.mark.release
def test_glm_shares_its_selections_between_layers_and_between_drafts(with_oracle, device):
    """Its index_topk is 13, so the model's last step selects, and its MTP layer pads."""
    folder, oracle = with_oracle("glm")
    served, prompt = Served(folder, device, speculative_algorithm="EAGLE"), random_prompt(15)
    states = served.check(oracle, prompt, prefilled=12)
    following, first = served.step(prompt[1:6], 0)
    drafted = served.model.draft(following, states[:5], first)[-1:]
    draft, second = served.step([7], 5)
    second.shared.update(first.shared_rows(torch.tensor([4], device=device)))
    drafted = torch.cat([drafted, served.model.draft(draft, drafted, second)])
    assert_matches(served.model.logits(drafted), oracle.draft_logits(prompt[:6], [7, 0]))


@pytest.mark.release
def test_v4_completes_groups_and_leaves_its_window(with_oracle, device):
    """Its window and its longer groups have 128 tokens, and the second step crosses that."""
    folder, oracle = with_oracle("v4")
    Served(folder, device, page_size=32).check(oracle, random_prompt(131), prefilled=126)
