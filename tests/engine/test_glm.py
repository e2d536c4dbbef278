"""What GLM shares: a selection between layers, and one between the steps of its MTP layer."""

import pytest

from baton_core.generation import Sampling
from baton_engine.models.deepseek.indexer import Indexer
from tests.support.checkpoints import random_prompt
from tests.support.drafts import draft_error, record_drafts
from tests.support.glm_mtp import GlmOracle
from tests.support.layouts import LAYOUTS
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.relatives import write_glm
from tests.support.workers import generation, workers

EAGLE = {"speculative_algorithm": "EAGLE"}
release = pytest.mark.release


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        pytest.param(0, {}, marks=release),
        (1, LAYOUTS["colocated"].flags),
        pytest.param(1, LAYOUTS["dp+ep"].flags | {"as_on_gpu": True}, marks=release),
    ],
    ids=["own selections", "shared under CP", "shared in padded steps"],
)
async def test_drafts_are_those_of_plain_pytorch_and_change_no_answer(shape, flags, random_model):
    """One context stays below index_topk, one crosses it, and one starts above it."""
    written = random_model("glm", shape)
    topk = written.config.index_topk
    requests = [
        generation(random_prompt(length), 8, Sampling(temperature=5, seed=length))
        for length in (2, topk - 4, 3 * topk)
    ]
    async with workers(written.folder, prefill_workers=0) as pair:
        plain = await pair.generate_all(requests)
    async with workers(written.folder, **flags, **EAGLE) as pair:
        chains = record_drafts(pair.decode)
        drafted = [await pair.generate(request) for request in requests]
        assert 0 < pair.decode.status.accepted_tokens < pair.decode.status.draft_tokens
    for request, reply, wanted in zip(requests, drafted, plain, strict=True):
        assert (reply.tokens, reply.logprobs) == (wanted.tokens, wanted.logprobs)
        assert draft_error(written.judge, chains, request, reply) < TOLERANCE


@release
def test_the_plain_mtp_layer_is_transformers_own_until_it_shares(tmp_path):
    folder = write_glm(tmp_path, rms_norm_eps=1e-6)
    tokens, drafts = random_prompt(60), [5, 6, 7]
    plain = GlmOracle(folder)
    theirs = Oracle(folder).draft_logits(tokens, drafts)
    assert (plain.draft_logits(tokens, drafts) - theirs).abs().max() < TOLERANCE
    plain.mtp.config["index_share_for_mtp_iteration"] = True
    first, *later = (plain.draft_logits(tokens, drafts) - theirs).abs().amax(1)
    assert first < TOLERANCE and min(later) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("keys", "shared_layers"),
    [
        ({"index_topk_pattern": "FSSF", "index_topk_freq": 2}, (1, 2)),
        pytest.param({"index_topk_freq": 2}, (2,), marks=release),
        pytest.param({"index_topk_freq": 4, "index_skip_topk_offset": 3}, (3,), marks=release),
    ],
    ids=str,
)
async def test_only_the_full_layers_select_and_cache_index_keys(
    keys, shared_layers, tmp_path, monkeypatch
):
    """Without prompt log-probabilities, the last layer runs on the sampled rows alone."""
    folder = write_glm(tmp_path, shared_layers, num_hidden_layers=4, **keys)
    selecting, select = set(), Indexer.__call__
    monkeypatch.setattr(
        Indexer, "__call__", lambda self, *x: selecting.add(self.keys) or select(self, *x)
    )
    prompt = random_prompt(70)
    async with workers(folder, **LAYOUTS["colocated"].flags) as pair:
        Oracle(folder).check(prompt, await pair.generate(generation(prompt)))
        cached = {each for each in pair.decode.ranks[0].cache.shard if each.kind == "keys"}
    assert selecting == cached
    assert {int(each.layer.split(".")[2]) for each in cached} == {0, 1, 2, 3} - {*shared_layers}
