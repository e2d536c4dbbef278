"""Loads a checkpoint into transformers, past the traps that would make that a wrong reference."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from baton_core.checkpoint import read_json
from baton_core.checkpoint.architectures import ARCHITECTURES

# transformers fixes the ε of these norms, where these models take it from their configs.
_LATENT_NORMS = ("q_a_layernorm", "kv_a_layernorm")
_WITH_OWN_EPS = ("glm_moe_dsa", "kimi_k25")


def load_reference(folder: Path) -> Any:
    """In float32. Raises if transformers would make up a weight."""
    config = _config(folder)
    is_multimodal = config.model_type == "kimi_k25"
    auto_model = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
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
