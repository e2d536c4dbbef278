"""What is refused before or while weights load, and what the loader reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_engine.blueprint import Blueprint
from baton_kernels import Ops
from tests.support.checkpoints import OTHER_SHAPE, write_v32
from tests.support.workers import Worker, settings_for


@pytest.fixture
def folder(v32, tmp_path):
    return shutil.copytree(v32, tmp_path / "a model")


def refusal(folder, **flags):
    with pytest.raises(StartupError) as error:
        Worker(settings_for(folder, **flags), "decode")
    assert "\n" not in str(error.value)
    return str(error.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_truncated_weight_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated" in refusal(folder)


def test_a_missing_weight_file(folder):
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "model-2.safetensors is missing" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model.safetensors").unlink()
    assert "has no weights" in refusal(folder)


def test_a_missing_tensor(folder):
    name = "model.layers.2.mlp.experts.9.up_proj.weight"
    edit_weights(folder, lambda tensors: tensors.pop(name))
    assert f"lack {name}" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "unknown architecture MambaForCausalLM"),
        ({"architectures": None}, "unknown architecture"),
        ({"kv_lora_rank": 64}, "has shape [144, 64], but config.json implies [80, 64]"),
        ({"attention_bias": True}, "attention_bias"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ({"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ({"n_group": 5}, "n_group"),
        ({"vocab_size": 10**10}, "too large for memory"),
    ],
)
def test_a_config_that_cannot_be_served(folder, change, named):
    edit_config(folder, **change)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"tp_size": 3}, "4 attention heads cannot be split over 3"),
        ({"tp_size": 3, "dp_size": 3, "enable_dp_attention": True}, "16 experts cannot be split"),
        ({"context_length": 200_000}, "above the model's limit of 163840"),
        ({"context_length": 4096}, "--max-total-tokens 2048 cannot hold one request"),
        ({"max_total_tokens": 10**12}, "lower --max-total-tokens"),
    ],
)
def test_impossible_flags_are_refused_before_any_weight_is_opened(folder, flags, named):
    (folder / "model.safetensors").unlink()
    assert named in refusal(folder, **flags)


def test_flags_that_need_deepseek(llama):
    assert "needs an MTP layer" in refusal(llama, speculative_algorithm="NEXTN")
    assert "only for DeepSeek" in refusal(llama, kv_cache_dtype="fp8_e4m3")


def test_a_folder_as_windows_and_macos_leave_it(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert Worker(settings_for(folder), "decode").engine.vocab_size == 509


def test_close_router_biases_stay_apart_in_bfloat16(folder):
    """Near 7, bf16 has steps of 1/32 and would make these sixteen one."""
    bias = 7 + torch.arange(16) * 1e-4
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit_weights(folder, lambda tensors: tensors.update({name: bias}))
    worker = Worker(settings_for(folder, dtype="bfloat16"), "decode")
    router = worker.ranks[0].model.blocks[1].mlp.routed.router
    assert router.bias.dtype == torch.float32 and torch.equal(router.bias, bias)
    chosen, _ = router(torch.zeros(1, 64))
    assert sorted(chosen[0].tolist()) == [12, 13, 14, 15]


def test_fp8_weights_stay_fp8_in_memory(fp8_v32, tmp_path):
    def expert_bytes(model):
        rank = Worker(settings_for(model, dtype="bfloat16"), "decode").ranks[0]
        return sum(matrix.data.nbytes for matrix in rank.model.blocks[-1].mlp.routed.matrices)

    assert expert_bytes(fp8_v32) < 0.7 * expert_bytes(write_v32(tmp_path, **OTHER_SHAPE))


@pytest.mark.parametrize(
    ("role", "flags"),
    [
        ("decode", {"dp_size": 8, "enable_dp_attention": True}),
        ("prefill", {"attn_cp_size": 8}),
        ("decode", {"attn_cp_size": 8}),
    ],
    ids=["dp", "cp", "tp"],
)
def test_every_tensor_of_the_real_checkpoint_is_accounted_for(public_data, role, flags):
    settings = Settings.load(tp_size=8, speculative_algorithm="EAGLE", **flags)
    blueprint = Blueprint.read(public_data / "deepseek-v3.2", settings, role)
    layout = blueprint.published_layout()
    for rank in range(8):
        blueprint.inventory(layout, Ops(blueprint.dtype), rank)
    copies = {f"model.layers.61.{name}.weight" for name in ("embed_tokens", "shared_head.head")}
    assert len(layout.shapes.keys() | copies) == len(layout.shapes) + 2 == 92_425
    elements = sum(torch.Size(shape).numel() for shape in layout.shapes.values())
    assert elements + 2 * 129_280 * 7168 == 685_396_921_376


def test_the_softmax_scale_of_the_real_config_includes_yarn(public_data):
    config = Blueprint.read(public_data / "deepseek-v3.2", Settings.load(), "decode").config
    assert config.rope_parameters.softmax_gain / 192**0.5 == pytest.approx(0.1352338, abs=1e-7)
    assert config.rope_parameters.amplitude == 1
