"""`--deterministic`: a whole V3.2 in bf16 and FP8 gives a request the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.models.batch import Batch, BatchSize
from baton_engine.weights.sources import Checkpoint
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.target import Target
from tests.support.checkpoints import random_prompt, write_v32
from tests.support.workers import fill_with_nan, settings_for
from tools.random_checkpoint import FP8_CONFIG

pytestmark = pytest.mark.usefixtures("_dot_that_treats_rows_alike")

PAGES, PAGE_SIZE = 2, 16  # of each request
SUBJECT = random_prompt(9)
# The steps of each batch, as (request, start, end). Request 0 is the subject.
ALONE = [[(0, 0, 8)], [(0, 8, 9)]]
BATCHES = {
    "behind a prompt": [[(1, 0, 11), (0, 0, 9)]],
    "in other chunks": [[(0, 0, 3), (1, 0, 1)], [(1, 1, 2), (0, 3, 9)]],
    "among decoding requests": [
        [(1, 0, 1), (0, 0, 8), (2, 0, 1)],
        [(1, 1, 2), (0, 8, 9), (2, 1, 2)],
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Wide enough that a product's depth is split, and that sparse attention selects."""
    shape = {"hidden_size": 128, "moe_intermediate_size": 32, "n_shared_experts": 32}
    shape |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    changes = shape | experts | {"index_topk": 6, "num_attention_heads": 2, "index_n_heads": 2}
    return write_v32(tmp_path_factory.mktemp("fp8"), **changes, quantization_config=FP8_CONFIG)


def logits_of_subject(folder, device, steps, *, deterministic):
    config = EngineConfig.read(folder, settings_for(folder, dtype="bfloat16"), "decode")
    ops = TritonOps(torch.bfloat16, device, replace(Target.of(device), deterministic=deterministic))
    checkpoint, topology = Checkpoint(folder), config.topology(0)
    model = config.load(checkpoint, ops, topology, lambda nbytes: None)
    cache = KVCache(config.inventory(checkpoint.outline(), ops).cache, 3 * PAGES, PAGE_SIZE, ops)
    fill_with_nan(cache)
    prompts = [SUBJECT, random_prompt(11), random_prompt(2)]
    tables = dict.fromkeys(cache.groups, torch.arange(3 * PAGES, device=device).int().view(3, -1))
    logits = []
    for step in steps:
        rows = [(prompts[own][p], p, own) for own, start, end in step for p in range(start, end)]
        tokens, positions, requests = torch.tensor(rows, device=device).int().T.contiguous()
        size = BatchSize([len(rows)], len(step), max(end for *_, end in step))
        states = model(tokens, Batch.of(positions, requests, size, tables, cache, topology))
        logits.append(model.logits(states)[requests == 0])
    return torch.cat(logits)


def test_a_request_gets_the_same_bits_alone_and_in_three_batches(folder, device):
    alone = logits_of_subject(folder, device, ALONE, deterministic=True)
    assert alone.isfinite().all()
    for name, steps in BATCHES.items():
        assert torch.equal(logits_of_subject(folder, device, steps, deterministic=True), alone), (
            name
        )


@pytest.mark.release
def test_without_the_flag_the_batch_changes_the_bits(folder, device):
    alone, batched = (
        logits_of_subject(folder, device, steps, deterministic=False)
        for steps in (ALONE, BATCHES["behind a prompt"])
    )
    assert not torch.equal(alone, batched)
    assert (alone - batched).std() < 0.1 * alone.std()
