"""Random checkpoints of Qwen, GLM and Kimi, with the names, keys and formats that are published."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_v32, write_with_transformers
from tests.support.odd_checkpoints import edit_config, edit_weights
from tests.support.packers import Fp8, PackQuantized
from tests.support.quantised import Recipe, compressed, group, write_quantised

_FP8 = Recipe(
    {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    {"lm_head|weights_proj|eh_proj": None, "": Fp8("block", "weight_scale_inv")},
)
_INT4_EXPERTS = Recipe(
    compressed(
        "pack-quantized",
        [group("Linear", "int", 4, "group", 32, symmetric=True)],
        ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"],
    ),
    {r"\.experts\.": PackQuantized(symmetric=True, scale_dtype=torch.bfloat16), "": None},
)
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_KIMI_ROPE = {
    "type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
    "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
}  # fmt: skip
_VISION = {
    "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
    "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2,
}  # fmt: skip


def as_written(folder):
    """Each of these returns the folder to serve, and one with the same values for transformers."""
    return folder, folder


def in_fp8(folder):
    return write_quantised(folder, folder.parent, _FP8)


def with_int4_experts(folder):
    """K2.5 declares them in its text_config."""
    served, twin = write_quantised(folder, folder.parent, _INT4_EXPERTS)
    text_config = json.loads((served / "config.json").read_text())["text_config"]
    text_config["quantization_config"] = _INT4_EXPERTS.config
    edit_config(served, ["quantization_config"], text_config=text_config)
    return served, twin


def write_qwen(folder, model_type, rope_scaling=None, **sizes):
    """In bf16, and with the config in the spelling of transformers 4."""
    write_with_transformers(folder, model_type, eos_token_id=2, **sizes)
    edit_weights(folder, lambda stored: stored.update({k: v.bfloat16() for k, v in stored.items()}))
    newer_keys = ["rope_parameters", "dtype", "layer_types", "num_local_experts"]
    older = {"rope_theta": 1e6, "rope_scaling": rope_scaling, "torch_dtype": "bfloat16"}
    edit_config(folder, newer_keys, **older, **sizes)
    return folder


def write_glm(folder, shared_layers=(), **changes):
    """`shared_layers` are those that the changes leave without an indexer."""
    config = {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
        "indexer_rope_interleave": True,
        "rms_norm_eps": 1e-5,
    }
    write_v32(folder, without=["rope_scaling", "rope_theta"], **config | changes | _ONE_GROUP)
    absent = tuple(f"model.layers.{layer}.self_attn.indexer." for layer in shared_layers)

    def drop_indexers(stored):
        for name in [name for name in stored if name.startswith(absent)]:
            del stored[name]

    edit_weights(folder, drop_indexers)
    return folder


def write_kimi_k2(folder, **changes):
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "kimi_k2",
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "rope_scaling": _KIMI_ROPE,
        "num_nextn_predict_layers": 0,
    }
    indexer = ["index_topk", "index_n_heads", "index_head_dim"]
    return write_v32(folder, without=indexer, **config | changes | _ONE_GROUP)


def write_kimi_k25(folder, **changes):
    """transformers supplies the vision tower, and the names of all the tensors."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = write_kimi_k2(folder.with_name("text"), **{"rms_norm_eps": 1e-5} | changes)
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": json.loads((text / "config.json").read_text()),
        "vision_config": _VISION,
        "projection_hidden_size": _VISION["hidden_size"],
        "tie_word_embeddings": False,
    }
    published = json.dumps(config)  # before transformers rewrites the inner model_type
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    (folder / "config.json").write_text(published)

    stored = load_file(folder / "model.safetensors")
    own = {f"language_model.{k}": v for k, v in load_file(text / "model.safetensors").items()}
    # In saving, transformers gives the text model's layers the name of the tower's.
    vision = {k: v for k, v in stored.items() if not k.startswith("language_model.")}
    assert own.keys() == {name.replace(".blocks.", ".layers.") for name in stored.keys() - vision}
    (folder / "model.safetensors").unlink()
    vision = {name.removeprefix("model."): tensor for name, tensor in vision.items()}
    save_file(vision | own, folder / "model.safetensors", {"format": "pt"})
    return folder
