"""Quantised checkpoints give the answers of their dequantised twins, and stay packed."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_core.errors import StartupError
from baton_core.layout import Layout
from baton_engine.distributed.topology import Topology
from baton_engine.models.registry import read_config
from baton_engine.ranks.loading import open_checkpoint, preflight
from baton_engine.weights.loader import Loader
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Ops
from tests.support.checkpoints import random_prompt, write_v32, write_with_transformers
from tests.support.odd_checkpoints import edit_weights
from tests.support.oracle import oracle
from tests.support.packers import Fp8, Gptq, Nvfp4, PackQuantized
from tests.support.quantised import RECIPES, write_quantised
from tests.support.workers import generation, settings_for, workers

O_PROJ = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    few_experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    v32 = write_v32(tmp_path_factory.mktemp("v32"), **few_experts)
    return cache(lambda name: write_quantised(v32, tmp_path_factory.mktemp(name), RECIPES[name]))


def save_alone(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")


def read_values(folder, scheme, module, shape, rows=None):
    load = Loader(
        Checkpoint(folder), Ops(torch.float32), Topology.build(Layout(1), 0), scheme=scheme
    )
    weight = load.weight(module, shape, rows)
    return weight.encoding.dequantise(weight, torch.float32).float()


def open_weights(folder, **flags):
    config, ops = preflight(settings_for(folder, **flags), "decode")
    return config, ops, open_checkpoint(config)


async def check_answers(folder, twin, **flags):
    prompt = random_prompt(40)
    async with workers(folder, prefill_workers=0, **flags) as pair:
        oracle(twin).check(prompt, await pair.generate(generation(prompt, 3, prompt_logprobs=2)))


@pytest.mark.parametrize("name", RECIPES)
def test_shards_that_begin_and_end_inside_a_word_have_the_twins_values(name, quantised):
    folder, twin = quantised(name)
    scheme = read_config(folder).scheme
    checkpoint = Checkpoint(folder)
    load = Loader(checkpoint, Ops(torch.float32), Topology.build(Layout(1), 0), scheme=scheme)
    for key, values in load_file(twin / "model.safetensors").items():
        if values.ndim == 2 and (".experts." not in key or ".experts.3." in key):
            rows = range(3, len(values) - 2)
            weight = load.weight(key.removesuffix(".weight"), tuple(values.shape), rows)
            read = weight.encoding.dequantise(weight, torch.float32).float()
            # NVFP4's three factors may be multiplied in any order.
            assert torch.allclose(read, values[3:-2].float(), rtol=1e-6, atol=0), key


@pytest.mark.parametrize("name", RECIPES)
def test_the_config_alone_gives_the_size_and_every_tensor_is_accounted_for(name, quantised):
    folder, _ = quantised(name)
    config, ops, checkpoint = open_weights(folder, speculative_algorithm="EAGLE")
    planned = config.inventory(config.published_layout(), ops).weight_bytes
    assert planned == config.inventory(checkpoint.outline(), ops).weight_bytes
    assert not checkpoint.warnings


@pytest.mark.parametrize("name", ["gptq", "modelopt-mixture"])
async def test_row_parallel_shards_that_cut_through_groups(name, quantised):
    await check_answers(*quantised(name), tp_size=4, collectives="fast")


@pytest.mark.parametrize("name", ["awq", "compressed-int4", "modelopt-nvfp4"])
async def test_granite_whose_experts_are_fused(name, granite, tmp_path):
    recipe = RECIPES[name]
    if name == "awq":  # it takes only linear modules
        recipe = replace(recipe, packers={"put_linear": None} | recipe.packers)
    await check_answers(*write_quantised(granite, tmp_path, recipe), tp_size=2)


async def test_llama_with_a_short_last_group(tmp_path):
    source = write_with_transformers(tmp_path / "source", "llama", intermediate_size=72)
    await check_answers(*write_quantised(source, tmp_path, RECIPES["awq"]), tp_size=2)


@pytest.mark.parametrize(
    ("name", "packer"),
    [
        ("compressed-mixture", PackQuantized()),
        ("compressed-fp8", Fp8("tensor")),
        ("modelopt-nvfp4", Nvfp4("modelopt")),
    ],
)
def test_experts_that_are_fused_into_one_tensor(name, packer, quantised, tmp_path):
    packed = packer(torch.randn(4, 20, 64, generator=torch.Generator().manual_seed(0)))
    tensors = {f"experts.{key}": each.contiguous() for key, each in packed.tensors.items()}
    save_alone(tensors, tmp_path)
    scheme = read_config(quantised(name)[0]).scheme
    read = read_values(tmp_path, scheme, "experts", (4, 20, 64), range(1, 3))
    assert torch.allclose(read, packed.values[1:3], rtol=1e-6, atol=0)


def test_a_gptq_zero_of_0_that_borrowed_from_its_neighbour(quantised, tmp_path):
    zeros = torch.tensor([0, 0, 5, 15, 0, 1, 7, 0])[:, None]
    tensors = Gptq(version=2).pack(torch.full((8, 32), 3), torch.ones(8, 1).half(), zeros)
    tensors["qzeros"] -= 0x11111111
    stored = {f"down_proj.{key}": each.contiguous() for key, each in tensors.items()}
    save_alone(stored, tmp_path)
    scheme = read_config(quantised("gptq")[0]).scheme
    assert read_values(tmp_path, scheme, "down_proj", (8, 32)).eq(3 - zeros).all()


def test_an_mtp_layer_that_the_quantiser_left_alone_without_saying_so(quantised):
    folder, _ = quantised("modelopt-nvfp4")
    scheme = read_config(folder).scheme.model_validate(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    )
    stored = load_file(folder / "model.safetensors")["model.layers.3.eh_proj.weight"]
    read = read_values(folder, scheme, "model.layers.3.eh_proj", (64, 128))
    assert torch.equal(read, stored.float())


@pytest.mark.parametrize(
    ("name", "tensor", "change", "named"),
    [
        ("gptq-v2", "g_idx", lambda stored: stored.flip(0), "g_idx reorders the inputs"),
        ("gptq-v2", "scales", lambda stored: stored[:1], "scales has shape [1, 64]"),
        ("gptq-v2", "scales", torch.Tensor.int, "scales has the type int32"),
        ("compressed-int8", "weight", torch.Tensor.byte, "weight has the type uint8"),
    ],
)
def test_a_tensor_that_contradicts_the_config(name, tensor, change, named, quantised, tmp_path):
    folder, _ = quantised(name)
    stored = load_file(folder / "model.safetensors")
    stored[f"{O_PROJ}.{tensor}"] = change(stored[f"{O_PROJ}.{tensor}"])
    save_alone(stored, tmp_path)
    with pytest.raises(StartupError) as error:
        read_values(tmp_path, read_config(folder).scheme, O_PROJ, (64, 128))
    assert f"{O_PROJ}.{named}" in str(error.value)


def test_gptq_that_names_the_wrong_version(quantised):
    folder, _ = quantised("gptq")
    scheme = read_config(folder).scheme.model_copy(update={"checkpoint_format": "gptq_v2"})
    with pytest.raises(StartupError, match="correct sym or checkpoint_format"):
        read_values(folder, scheme, "lm_head", (509, 64))


@pytest.mark.parametrize("tensor", ["weight_zero_point", "weight_g_idx", "input_scale"])
def test_a_tensor_that_the_config_does_not_declare(tensor, quantised, tmp_path):
    folder = shutil.copytree(quantised("compressed-int4")[0], tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.update({f"{O_PROJ}.{tensor}": torch.ones(4)}))
    with pytest.raises(StartupError, match=f"hold {O_PROJ}.{tensor}"):
        open_weights(folder)
