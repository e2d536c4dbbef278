"""What is refused before or while weights load, and what the loader reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_engine.config.engine_config import EngineConfig
from baton_kernels import Ops
from tests.support.checkpoints import OTHER_SHAPE, write_v32
from tests.support.odd_checkpoints import edit_config, edit_weights
from tests.support.workers import Worker, settings_for
from tools.random_checkpoint import FP8_CONFIG


@pytest.fixture
def folder(v32, tmp_path):
    return shutil.copytree(v32, tmp_path / "a model")


def refusal(folder, **flags):
    with pytest.raises(StartupError) as error:
        Worker(settings_for(folder, **flags), "decode")
    assert "\n" not in str(error.value)
    return str(error.value)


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
        ({"architectures": None, "model_type": "mamba"}, "unknown architecture mamba"),
        ({"kv_lora_rank": 64}, "has shape [144, 64], but config.json implies [80, 64]"),
        ({"attention_bias": True}, "attention_bias"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ({"model_type": "glm_moe_dsa"}, "two models: DeepseekV32ForCausalLM, and model_type glm"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ({"per_layer_config": {"0": {}}}, "per_layer_config"),
        ({"index_topk_freq": 4}, "index_topk_freq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.yarn.factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 1, "alpha": 1000}}, "alpha"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale_all_dim": 1}}, "mscale_all_dim"),
        ({"rope_scaling": {"full_attention": {"rope_type": "yarn"}}}, "differ by layer type"),
        ({"quantization_config": FP8_CONFIG | {"activation_scheme": "static"}}, "activation_sch"),
        ({"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ({"quantization": {"bits": 4}}, "declares quantization"),
        ({"num_hidden_layers": 2}, "hold model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 4}, "hold model.layers.3.eh_proj.weight"),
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


def test_an_adapter_is_refused_before_any_weight_is_opened(folder):
    (folder / "model.safetensors").unlink()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert f"{folder / 'adapter_config.json'} declares a PEFT adapter" in refusal(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.self_attn.o_proj.weight_scale",
        "model.layers.1.self_attn.o_proj.weight_scale_inv",
        "model.layers.2.mlp.experts.16.up_proj.weight",
        "model.layers.2.self_attn.k_proj.k_scale",
        "model.norm.bias",
        "model.embed_layernorm.weight",
        "lm_head.bias",
        "base_model.model.model.layers.0.self_attn.o_proj.lora_A.weight",
    ],
)
def test_an_unread_tensor_that_would_change_the_answer_stops_start_up(folder, name):
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    assert f"hold {name}, which the model of config.json has no place for" in refusal(folder)


def test_v32s_indexer_is_not_passed_over_when_the_config_says_v3(folder):
    edit_config(folder, architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3")
    assert "self_attn.indexer.wk.weight" in refusal(folder)


def test_any_other_unread_tensor_or_file_draws_one_warning(folder, caplog):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "score.weight", "v_head.summary.bias"]
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(4) for name in names}))
    shutil.copy(folder / "model.safetensors", folder / "model.old.safetensors")
    Worker(settings_for(folder, tp_size=2), "decode")
    assert caplog.messages == [
        f"these stored tensors are not used: {', '.join(names)}",
        "these weight files are not read: model.old.safetensors",
    ]


@pytest.mark.parametrize("algorithm", [None, "EAGLE"])
def test_a_sound_checkpoint_draws_no_warning(fp8_v32, algorithm, caplog):
    Worker(settings_for(fp8_v32, tp_size=2, speculative_algorithm=algorithm), "decode")
    assert not caplog.messages


def test_shards_that_disagree_on_a_tensor_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    norm = load_file(folder / "a.safetensors")["model.norm.weight"]
    save_file({"model.norm.weight": norm}, folder / "b.safetensors")
    Worker(settings_for(folder), "decode")
    save_file({"model.norm.weight": norm + 1}, folder / "c.safetensors")
    assert "c.safetensors hold different values for model.norm.weight" in refusal(folder)


def test_flags_that_need_deepseek(llama):
    assert "needs an MTP layer" in refusal(llama, speculative_algorithm="NEXTN")
    assert "needs a latent (MLA) KV cache" in refusal(llama, kv_cache_dtype="fp8_e4m3")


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
    router = worker.ranks[0].model.layers[1].mlp.experts.router
    loaded = router.e_score_correction_bias
    assert loaded.dtype == torch.float32 and torch.equal(loaded, bias)
    chosen, _ = router(torch.zeros(1, 64))
    assert sorted(chosen[0].tolist()) == [12, 13, 14, 15]


def test_fp8_weights_stay_fp8_in_memory(fp8_v32, tmp_path):
    def expert_bytes(model):
        rank = Worker(settings_for(model, dtype="bfloat16"), "decode").ranks[0]
        return sum(matrix.data.nbytes for matrix in rank.model.layers[-1].mlp.experts.matrices)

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
    config = EngineConfig.read(public_data / "deepseek-v3.2", settings, role)
    layout = config.published_layout()
    for rank in range(8):
        config.inventory(layout, Ops(config.dtype), rank)
    copies = {f"model.layers.61.{name}.weight" for name in ("embed_tokens", "shared_head.head")}
    assert len(layout.shapes.keys() | copies) == len(layout.shapes) + 2 == 92_425
    elements = sum(torch.Size(shape).numel() for shape in layout.shapes.values())
    assert elements + 2 * 129_280 * 7168 == 685_396_921_376


def test_the_softmax_scale_of_the_real_config_includes_yarn(public_data):
    config = EngineConfig.read(public_data / "deepseek-v3.2", Settings.load(), "decode").model
    assert config.rope_parameters.softmax_gain / 192**0.5 == pytest.approx(0.1352338, abs=1e-7)
    assert config.rope_parameters.amplitude == 1
