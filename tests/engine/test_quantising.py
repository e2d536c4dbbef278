"""`--quantization`: the rounding, the model that it gives, and the cache on disk."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from baton_engine.ranks.loading import open_checkpoint, preflight
from baton_engine.weights.quantising import loader
from baton_engine.weights.quantising.recipes import recipe_for
from baton_engine.weights.quantising.rounding import quantise
from tests.support.checkpoints import random_prompt
from tests.support.oracle import oracle
from tests.support.workers import generation, settings_for, workers

DP = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
CP = {"tp_size": 2, "attn_cp_size": 2}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "quantized"


@pytest.fixture
def roundings(monkeypatch):
    """Gets an entry whenever rows are rounded."""
    calls = []
    monkeypatch.setattr(loader, "quantise", lambda *args: calls.append(1) or quantise(*args))
    return calls


def error_of(weights, code):
    return float((quantise(weights, code, 32).dequantise() - weights).norm() / weights.norm())


def test_the_search_beats_rounding_to_the_range():
    weights = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    groups = weights.view(-1, 32)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low) / 15
    plain = ((groups - low) / step).round() * step + low
    assert error_of(weights, "int4") < 0.95 * (plain - groups).norm() / groups.norm()
    assert error_of(weights, "int8") < 0.006


@pytest.mark.parametrize("code", ["int4", "int8"])
def test_odd_groups_survive(code):
    """Zeros, constants, one sign, a lone spike, tiny and huge values, and a short last group."""
    noise = torch.rand(45, generator=torch.Generator().manual_seed(0))
    rows = [
        0 * noise,
        0 * noise + 3,
        0 * noise - 3,
        1 + noise,
        -noise,
        (noise == noise.max()) * 1.0,
    ]
    weights = torch.stack([*rows, (noise - 0.5) * 1e-20, (noise - 0.5) * 1e20])
    errors = (quantise(weights, code, 32).dequantise() - weights).abs().amax(1)
    assert (errors <= weights.abs().amax(1) / (12 if code == "int4" else 127) + 1e-28).all()


@pytest.mark.parametrize("code", ["int4", "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(code, value):
    weights = torch.ones(2, 64)
    weights[0, 5] = value
    assert quantise(weights, code, 32).dequantise().isfinite().all(1).tolist() == [False, True]


def test_a_row_gets_the_same_codes_among_any_others():
    weights = torch.randn(301, 96)
    whole, some = (quantise(rows, "int4", 32).dequantise() for rows in (weights, weights[7:10]))
    assert torch.equal(whole[7:10], some)


def dequantised_twin(folder, quantization, target):
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and (recipe := recipe_for(quantization, name)):
            tensors[name] = (
                quantise(tensor.flatten(0, -2), *recipe).dequantise().reshape(tensor.shape)
            )
    shutil.copytree(folder, target)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return target


async def scores(folder, **flags):
    async with workers(folder, **flags) as pair:
        reply = await pair.generate(generation(random_prompt(40), 4, prompt_logprobs=1))
        assert pair.decode.ranks[0].model.lm_head.weight.grouped
    return reply


@pytest.mark.parametrize(
    ("model", "quantization", "flags"),
    [
        ("other_v32", "int4", {"speculative_algorithm": "EAGLE"}),
        ("granite", "int8", {}),
        ("llama", "int4", {"tp_size": 2, "collectives": "fast"}),
    ],
)
async def test_the_answers_are_those_of_the_rounded_weights(
    model, quantization, flags, cache, tmp_path, request
):
    folder = request.getfixturevalue(model)
    reply = await scores(folder, quantization=quantization, quantization_cache_dir=cache, **flags)
    oracle(dequantised_twin(folder, quantization, tmp_path / "twin")).check(
        random_prompt(40), reply
    )
    with pytest.raises(AssertionError):
        oracle(folder).check(random_prompt(40), reply)


async def test_fp8_weights_give_the_same_bits_in_every_layout_from_one_cache(
    fp8_v32, cache, roundings
):
    flags = {"quantization": "int4", "quantization_cache_dir": cache, "dtype": "bfloat16"}
    alone = await scores(fp8_v32, prefill_workers=0, **flags)
    assert roundings
    roundings.clear()
    for layout in DP, CP:
        reply = await scores(fp8_v32, **layout, **flags)
        assert (reply.logprobs, reply.prompt_logprobs) == (alone.logprobs, alone.prompt_logprobs)
    assert not roundings


def load(folder, cache, quantization="int4"):
    settings = settings_for(folder, quantization=quantization, quantization_cache_dir=cache)
    config, ops = preflight(settings, "decode")
    checkpoint, loaded = open_checkpoint(config), []
    model = config.load(checkpoint, ops, config.topology(0), loaded.append)
    assert sum(loaded) == config.inventory(checkpoint.outline(), ops).weight_bytes
    return ops.embed(model.lm_head.weight, torch.arange(20, dtype=torch.int32)), config


def test_damaged_files_are_made_again(llama, cache, roundings):
    first, _ = load(llama, cache)
    files = sorted((cache / "v1").iterdir())
    contents = [path.read_bytes() for path in files]
    files[0].write_bytes(contents[0][:-9])
    files[1].write_bytes(contents[1][:-1] + bytes([contents[1][-1] ^ 1]))
    files[2].write_bytes(contents[3])
    roundings.clear()
    assert torch.equal(load(llama, cache)[0], first)
    assert len(roundings) == 3
    assert sorted((cache / "v1").iterdir()) == files
    assert safe_open(files[0], "pt").metadata()["version"] == "1"


def test_an_edited_tensor_is_rounded_again_and_no_other(llama, cache, roundings, tmp_path):
    first, _ = load(llama, cache)
    edited = shutil.copytree(llama, tmp_path / "edited")
    tensors = load_file(edited / "model.safetensors")
    tensors["lm_head.weight"] *= 2
    save_file(tensors, edited / "model.safetensors")
    roundings.clear()
    assert torch.equal(load(edited, cache)[0], 2 * first)
    assert len(roundings) == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(llama, cache, caplog, tmp_path):
    (tmp_path / "file").touch()
    assert torch.equal(load(llama, tmp_path / "file/below")[0], load(llama, cache)[0])
    assert caplog.text.count("--quantization-cache-dir") == 1


def test_workers_of_different_precisions_do_not_share_pages(llama, cache):
    meanings = [load(llama, cache, each)[1].page_meaning() for each in (None, "int4", "int8")]
    assert len({json.dumps(meaning) for meaning in meanings}) == 3
    assert "quantization" not in meanings[0]
