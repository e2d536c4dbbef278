"""Quantised copies of a small checkpoint, each with a twin that holds the same values unpacked."""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.support.odd_checkpoints import edit_config
from tests.support.packers import Awq, Fp8, Gptq, IntQuantized, Mxfp4, Nvfp4, PackQuantized

_NEVER = r"embed_tokens|shared_head\.head|mlp\.gate$|router"
_LAST_LAYER = "model.layers.3"  # the MTP layer of the small V3.2


@dataclass(frozen=True)
class Recipe:
    config: dict
    packers: dict  # the first pattern that a module's name holds gives its packer, or None
    file: str = "config.json"
    extras: dict = field(default_factory=dict)  # scalars to store beside matrices, by pattern
    model_config: dict = field(default_factory=dict)


def compressed(format, groups, ignore=("lm_head",), **keys):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    keys |= {"format": format, "config_groups": named, "ignore": list(ignore)}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed"} | keys


def group(target, type, bits, strategy, size=None, *, activations=None, format=None, **keys):
    weights = {"type": type, "num_bits": bits, "strategy": strategy, "group_size": size} | keys
    return {
        "targets": [target],
        "weights": weights,
        "input_activations": activations,
        "format": format,
    }


def modelopt(algorithm, **keys):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm} | keys}


_STATIC = {"type": "float", "num_bits": 8, "strategy": "tensor"}
_BY_TOKEN = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
_BF16 = {"scale_dtype": torch.bfloat16}
_MODELOPT_FP8 = Fp8("tensor", scalar_shape=())
_MIXED_LAYERS = {
    "model.layers.0.mlp": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
    "model.layers.2.mlp.experts": {"quant_algo": "W4A8_MXFP4_FP8", "group_size": 32},
    **{f"model.layers.{index}.self_attn.o_proj": {"quant_algo": "FP8"} for index in range(4)},
}
# fmt: off
RECIPES = {
    "awq": Recipe(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM",
         "modules_to_not_convert": ["mlp.gate.", "indexer", "model.layers.0.mlp"]},
        {r"lm_head|indexer|layers\.0\.mlp": None, "": Awq()},
    ),
    "gptq": Recipe(
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False,
         "lm_head": True,
         "dynamic": {r"-:.*\.indexer\.": {}, "+:.*self_attn": {"bits": 8, "sym": False},
                     ".*down_proj": {"group_size": -1, "sym": False, "desc_act": True}}},
        {"indexer": None, "self_attn": Gptq(8), "down_proj": Gptq(4, -1), "": Gptq(symmetric=True)},
    ),
    "gptq-v2": Recipe(
        {"bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"},
        {"lm_head": None, "": Gptq(4, 64, version=2)},
        file="quantize_config.json",
    ),
    "compressed-int4": Recipe(
        compressed("pack-quantized", [group("Linear", "int", 4, "group", 32, actorder="weight")],
                   ignore=["lm_head", "re:.*shared_experts.*"]),
        {"lm_head|shared_experts": None, "": PackQuantized(symmetric=True, **_BF16)},
    ),
    "compressed-int8": Recipe(
        compressed("int-quantized", [group("Linear", "int", 8, "channel", activations=_BY_TOKEN)]),
        {"lm_head": None, "": IntQuantized(8, -1, True, **_BF16)},
    ),
    "compressed-fp8": Recipe(
        compressed("float-quantized", [group("Linear", "float", 8, "tensor", activations=_STATIC)],
                   kv_cache_scheme=_STATIC),
        {"lm_head": None, "": Fp8("tensor")},
        extras={"": "input_scale", "o_proj": "k_scale"},
    ),
    "compressed-mixture": Recipe(
        compressed("mixed-precision", [
            group("Linear", "int", 4, "group", 32, symmetric=False, format="pack-quantized"),
            group(r"re:.*1\.mlp\.experts", "float", 4, "tensor_group", 16),
            group(r"re:.*2\.mlp\.experts", "float", 4, "group", 32),
            group("re:.*shared_experts", "float", 8, "channel"),
            group("re:.*o_proj", "int", 8, "channel", symmetric=False),
            group("re:.*q_b_proj", "float", 8, "block", block_structure=[128, 128]),
            group("re:.*q_a_proj", "int", 8, "group", 32, symmetric=False, format="int-quantized"),
            group("model.layers.0.mlp.down_proj", "int", 4, "group", 64, format="int-quantized"),
        ], ignore=["re:.*weights_proj"]),
        {r"1\.mlp\.experts": Nvfp4("compressed"), r"2\.mlp\.experts": Mxfp4("compressed"),
         "shared_experts": Fp8("channel"), "o_proj": PackQuantized(8, -1, **_BF16),
         r"\.q_b_proj": Fp8("block"), "q_a_proj": IntQuantized(8, 32, **_BF16),
         r"0\.mlp\.down_proj": IntQuantized(4, 64, True, **_BF16), "weights_proj": None,
         "": PackQuantized(**_BF16)},
    ),
    "modelopt-nvfp4": Recipe(
        modelopt("NVFP4", group_size=16, kv_cache_quant_algo="FP8",
                 exclude_modules=["lm_head", "*.indexer*", f"{_LAST_LAYER}*"]),
        {f"lm_head|indexer|{_LAST_LAYER}": None, "": Nvfp4("modelopt")},
        file="hf_quant_config.json",
        extras={"": "input_scale", "o_proj": "v_scale"},
    ),
    "modelopt-fp8": Recipe(
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
        {"lm_head": None, "": _MODELOPT_FP8},
        extras={"": "input_scale"},
    ),
    "modelopt-mixture": Recipe(
        modelopt("MIXED_PRECISION", quantized_layers=_MIXED_LAYERS),
        {r"0\.mlp": Fp8("channel"), r"1\.mlp\.experts": Nvfp4("modelopt"),
         r"2\.mlp\.experts": Mxfp4("modelopt"), "o_proj": _MODELOPT_FP8, "": None},
        file="hf_quant_config.json",
    ),
    "mxfp4-experts": Recipe(
        {"quant_method": "fp8", "weight_block_size": [128, 128],
         "modules_to_not_convert": ["model.layers.0.self_attn.o_proj"]},
        {r"lm_head|weights_proj|eh_proj|0\.self_attn\.o_proj": None,
         r"\.experts": Mxfp4("deepseek"), "": Fp8("block", "weight_scale_inv")},
        model_config={"expert_dtype": "fp4"},
    ),
}
# fmt: on


def write_quantised(source, parent, recipe):
    """Returns the folders of the quantised checkpoint and of its twin."""
    folder, twin = (shutil.copytree(source, parent / name) for name in ("quantised", "twin"))
    values = load_file(source / "model.safetensors")
    stored = dict(values)
    for name, weight in values.items():
        module = name.removesuffix(".weight")
        packer = next(each for key, each in recipe.packers.items() if re.search(key, module))
        if weight.ndim == 1 or re.search(_NEVER, module) or not packer:
            continue
        packed = packer(stored.pop(name))
        values[name] = packed.values
        stored |= {f"{module}.{key}": each.contiguous() for key, each in packed.tensors.items()}
        for pattern, extra in recipe.extras.items():
            if re.search(pattern, module):
                stored[f"{module}.{extra}"] = torch.tensor(0.01)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(values, twin / "model.safetensors", metadata={"format": "pt"})
    declare(folder, recipe.config, recipe.file)
    edit_config(folder, **recipe.model_config)
    return folder, twin


def declare(folder, config, file="config.json"):
    if file == "config.json":
        edit_config(folder, quantization_config=config)
    else:
        (folder / file).write_text(json.dumps(config))
