"""Each architecture against transformers, through a prefill worker and a decode worker."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_kernels import Ops
from tests.support.checkpoints import (
    OTHER_SHAPE,
    TOPK,
    random_prompt,
    write_v32,
    write_with_transformers,
)
from tests.support.oracle import oracle
from tests.support.workers import generation, workers
from tools.random_checkpoint import spread


async def check_lengths(model, lengths, judge=None, **flags):
    """Alone and cold, then alone from the prefix cache, then all in one batch."""
    judge = judge or oracle(model)
    prompts = [random_prompt(length) for length in lengths]
    async with workers(model, **flags) as pair:
        for prompt in prompts:
            judge.check(prompt, await pair.generate(generation(prompt, prompt_logprobs=2)))
            cached = await pair.generate(generation(prompt))
            assert cached.cached_tokens == (len(prompt) - 1) // 4 * 4
            judge.check(prompt, cached)
        prompts += [random_prompt(length, seed=1) for length in lengths]
        batch = [generation(p, prompt_logprobs=i % 2 or None) for i, p in enumerate(prompts)]
        for prompt, reply in zip(prompts, await pair.generate_all(batch), strict=True):
            judge.check(prompt, reply)
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received > 0


@pytest.mark.parametrize(("model", "k"), [("v32", TOPK), ("other_v32", OTHER_SHAPE["index_topk"])])
async def test_v32_on_both_sides_of_index_topk(model, k, request):
    await check_lengths(request.getfixturevalue(model), [1, k - 1, k, k + 1, 10 * k])


async def test_v32_in_small_chunks_that_mix_requests(v32):
    await check_lengths(v32, [TOPK + 1, 70, 101], chunked_prefill_size=7)


async def test_v32_on_the_reference_ops(v32):
    await check_lengths(v32, [1, TOPK + 1, 100], ops=Ops(torch.float32))


@pytest.mark.parametrize("model", ["v3", "llama", "granite"])
async def test_the_other_architectures(model, request):
    await check_lengths(request.getfixturevalue(model), [1, 2, 37, 150], chunked_prefill_size=64)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
async def test_llama_rope_scaling(rope, tmp_path):
    parameters = rope | {"rope_theta": 500.0}
    model = write_with_transformers(tmp_path, "llama", head_dim=32, rope_parameters=parameters)
    await check_lengths(model, [90])


async def test_fp8_weights_give_the_answers_of_their_dequantised_twin(fp8_v32, tmp_path):
    stored = load_file(fp8_v32 / "model.safetensors")
    twin = {name: tensor for name, tensor in stored.items() if not name.endswith("_scale_inv")}
    for name, weight in twin.items():
        if weight.dtype == torch.float8_e4m3fn:
            twin[name] = weight.float() * spread(stored[f"{name}_scale_inv"], weight)
    write_v32(tmp_path, **OTHER_SHAPE)
    save_file(twin, tmp_path / "model.safetensors", metadata={"format": "pt"})

    await check_lengths(fp8_v32, [5, 60], judge=oracle(tmp_path))
    await check_lengths(fp8_v32, [60], judge=oracle(tmp_path), tp_size=4)
    # Row-parallel shards begin and end inside the blocks of scales.
    await check_lengths(fp8_v32, [60], judge=oracle(tmp_path), tp_size=4, collectives="fast")


async def test_a_sharded_checkpoint_that_transformers_saved(v32, tmp_path):
    oracle(v32)._model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    await check_lengths(tmp_path, [50], judge=oracle(v32))


@pytest.mark.parametrize("model", ["llama", "granite"])
async def test_bfloat16_stays_near_float32(model, request):
    """Rounding moves these log-probabilities by hundredths; a fault moves them by units."""
    folder, prompt = request.getfixturevalue(model), random_prompt(100)
    async with workers(folder, dtype="bfloat16") as pair:
        reply = await pair.generate(generation(prompt, prompt_logprobs=0))
    served = torch.tensor([entry.logprob for entry in reply.prompt_logprobs + reply.logprobs])
    exact, _ = oracle(folder).logprobs(prompt + reply.tokens)
    assert (served - exact).abs().median() < 0.03
