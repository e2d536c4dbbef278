"""Work that a step leaves out: the Python of a decode step, and most of a prompt's last layer."""

import pytest

from baton_engine.models.decoder import Decoder
from baton_engine.models.layers import MLP
from tests.support.checkpoints import random_prompt
from tests.support.oracle import oracle
from tests.support.workers import generation, workers


def spy_on(monkeypatch, layer):
    """The number of tokens in each call."""
    sizes, call = [], layer.__call__
    monkeypatch.setattr(
        layer, "__call__", lambda self, x, batch: sizes.append(len(x)) or call(self, x, batch)
    )
    return sizes


@pytest.mark.parametrize("model", ["v32", "granite", "llama"])
async def test_decode_steps_are_replayed(model, request, monkeypatch):
    folder, calls = request.getfixturevalue(model), spy_on(monkeypatch, Decoder)
    prompt = random_prompt(500)
    async with workers(folder, prefill_workers=0) as pair:
        reply = await pair.generate(generation(prompt, 24))  # outgrows its first recording
    oracle(folder).check(prompt, reply)
    assert calls == [1] * 4


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "glm"])
async def test_a_batch_of_each_family_is_replayed(family, random_model, monkeypatch):
    written, calls = random_model(family, 1), spy_on(monkeypatch, Decoder)
    requests = [generation(random_prompt(30, seed), 20) for seed in range(2)]
    async with workers(written.folder, prefill_workers=0) as pair:
        replies = await pair.generate_together(requests)
    for request, reply in zip(requests, replies, strict=True):
        written.judge.check(request.prompt, reply)
    assert calls.count(2) == 2


async def test_the_last_layer_computes_only_the_rows_that_are_sampled(llama, monkeypatch):
    calls = spy_on(monkeypatch, MLP)
    async with workers(llama, prefill_workers=0, chunked_prefill_size=30) as pair:
        await pair.generate(generation(random_prompt(50), 1))
        others = len(pair.decode.ranks[0].model.layers) - 1
    assert calls == [30] * others + [20] * others + [1]
