"""Writes and reads the model in V3.2's published layout."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from .chat_format import BOS, EOS
from .config import CONFIG
from .model import RecallModel
from .tokenizer import SPECIAL_TOKENS

_DRAFT_LAYER = f"model.layers.{CONFIG.num_hidden_layers}"
_MAX_POSITIONS = CONFIG.rope_scaling.factor * CONFIG.rope_scaling.original_max_position_embeddings
_TOKEN_IDS = {"bos_token_id": SPECIAL_TOKENS.index(BOS), "eos_token_id": SPECIAL_TOKENS.index(EOS)}

_JSON_FILES = {
    "config.json": {
        **dataclasses.asdict(CONFIG),
        **_TOKEN_IDS,
        "architectures": ["DeepseekV32ForCausalLM"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "ep_size": 1,
        "hidden_act": "silu",
        "max_position_embeddings": _MAX_POSITIONS,
        "model_type": "deepseek_v32",
        "moe_layer_freq": 1,
        "norm_topk_prob": True,
        "num_key_value_heads": CONFIG.num_attention_heads,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "tie_word_embeddings": False,
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "use_cache": True,
    },
    "generation_config.json": {**_TOKEN_IDS, "do_sample": False},
    "tokenizer_config.json": {
        "add_bos_token": False,
        "add_eos_token": False,
        "bos_token": BOS,
        "clean_up_tokenization_spaces": False,
        "eos_token": EOS,
        "model_max_length": _MAX_POSITIONS,
        "pad_token": EOS,
        "tokenizer_class": "PreTrainedTokenizerFast",
    },
}


def save(model: RecallModel, tokenizer: Tokenizer, folder: Path) -> None:
    tensors = {
        _published_name(name): tensor.to(_stored_dtype(name, torch.bfloat16))
        for name, tensor in model.state_dict().items()
    }
    tensors[f"{_DRAFT_LAYER}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{_DRAFT_LAYER}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in _JSON_FILES.items():
        text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
        (folder / name).write_text(text + "\n", encoding="utf-8")


def load(folder: Path, dtype: torch.dtype) -> RecallModel:
    """The saved model, computing in `dtype`."""
    stored = load_file(folder / "model.safetensors")
    model = RecallModel()
    tensors: dict[str, Tensor] = {
        name: stored[_published_name(name)].to(_stored_dtype(name, dtype))
        for name in model.state_dict()
    }
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False)


def _published_name(name: str) -> str:
    if name.startswith("draft."):
        return _DRAFT_LAYER + name.removeprefix("draft")
    return name if name.startswith("lm_head.") else f"model.{name}"


def _stored_dtype(name: str, default: torch.dtype) -> torch.dtype:
    """Norms and router biases stay float32, as published."""
    return torch.float32 if "norm." in name or name.endswith("correction_bias") else default
