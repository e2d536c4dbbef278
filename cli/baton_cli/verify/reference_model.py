"""Loads a checkpoint into transformers, past the traps that would make that a wrong reference."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from baton_core.checkpoint import locate, read_json, read_model_config
from baton_core.checkpoint.architectures import ARCHITECTURES
from baton_engine.weights.files import WeightFiles
from baton_kernels import fp8

# transformers fixes the ε of these norms, where these models take it from their configs.
_LATENT_NORMS = ("q_a_layernorm", "kv_a_layernorm")
_WITH_OWN_EPS = ("glm_moe_dsa", "kimi_k25")


def may_be_misread(name: str) -> bool:
    """Of the quantised checkpoints, it is known to read only DeepSeek's, and only in whole blocks.

    It takes a block's size from the grid of scales, which is wrong for a partial block.
    """
    folder = locate(name, weights=False)
    if (folder / "hf_quant_config.json").exists():
        return True
    declared = read_model_config(folder).get("quantization_config")
    if not declared:
        return False
    if not isinstance(declared, dict) or declared.get("quant_method") != "fp8":
        return True
    files = WeightFiles(locate(name, weights=True))
    matrices = (each for each in map(files.slice, files) if each.get_dtype() == "F8_E4M3")
    return any(size % fp8.BLOCK for matrix in matrices for size in matrix.get_shape())


def load_reference(folder: Path) -> Any:
    """In float32. Raises if transformers would make up a weight."""
    config = _config(folder)
    if quantization := getattr(config, "quantization_config", None):
        config.quantization_config = quantization | {"dequantize": True}
    is_multimodal = config.model_type == "kimi_k25"
    auto_model: Any = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, loading = auto_model.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := loading["missing_keys"]:
        raise ValueError(f"it finds no weight for {min(missing)}")
    if config.model_type in _WITH_OWN_EPS:
        for name, module in model.named_modules():
            if name.endswith(_LATENT_NORMS):
                module.variance_epsilon = config.get_text_config().rms_norm_eps
    return model.eval()


def _config(folder: Path) -> Any:
    """transformers goes by `model_type`, and Kimi-K2's is not that of its architecture."""
    stated = read_json(folder / "config.json")
    for name in ARCHITECTURES.keys() & (stated.get("architectures") or ()):
        own_type, *aliases = ARCHITECTURES[name].model_types
        if stated.get("model_type") in aliases:
            return AutoConfig.for_model(**stated | {"model_type": own_type})
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)
