"""Which models Baton serves. A gateway has no engine, and refuses the others by this table too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_core.checkpoint.files import read_model_config
from baton_core.errors import StartupError

_FULL = ("full_attention", "attention")
_SPARSE = (*_FULL, "indexed_attention", "deepseek_sparse_attention")
_WINDOWED = ("full_attention", "sliding_attention")
_COMPRESSED = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_QWEN_VARIANTS = ("use_sliding_window", "dual_chunk_attention_config")


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]  # transformers goes by these; the first implies the architecture
    layer_types: tuple[str, ...] = _FULL
    variants: tuple[str, ...] = ()  # keys that turn on another kind of attention


# By the names that SGLang and vLLM go by. Each has a `ModelFamily` in the engine.
ARCHITECTURES = {
    # Some copies of V3.2 say deepseek_v3, for the sake of older versions of transformers.
    "DeepseekV32ForCausalLM": Architecture(("deepseek_v32", "deepseek_v3"), _SPARSE),
    "DeepseekV3ForCausalLM": Architecture(("deepseek_v3", "kimi_k2"), _SPARSE),
    "DeepseekV4ForCausalLM": Architecture(("deepseek_v4",), _COMPRESSED),
    "GlmMoeDsaForCausalLM": Architecture(("glm_moe_dsa",), _SPARSE),
    "GraniteMoeForCausalLM": Architecture(("granitemoe",)),
    "KimiK25ForConditionalGeneration": Architecture(("kimi_k25", "kimi_k2", "deepseek_v3")),
    "LlamaForCausalLM": Architecture(("llama",)),
    "MinistralForCausalLM": Architecture(("ministral", "mistral"), _WINDOWED),
    "MistralForCausalLM": Architecture(("mistral",), _WINDOWED),
    "Qwen2ForCausalLM": Architecture(("qwen2",), variants=_QWEN_VARIANTS),
    "Qwen3ForCausalLM": Architecture(("qwen3",), variants=_QWEN_VARIANTS),
    "Qwen3MoeForCausalLM": Architecture(("qwen3_moe",), variants=_QWEN_VARIANTS),
}
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")

# Models that are easily taken for one of those, by their model types.
_LOOKALIKES = {
    "deepseek_v41": "DeepSeek-V4.1, whose attention and prompts differ from V4's",
    "glm5_next": "GLM-5.3-Flash, which has linear attention",
    "kimi_k3": "Kimi-K3, which has linear attention",
    "kimi_linear": "a Kimi with linear attention",
    "qwen3_5": "Qwen3.5, which has linear attention",
    "qwen3_5_moe": "Qwen3.5, which has linear attention",
    "qwen3_next": "Qwen3-Next, which has linear attention",
}


def read_served_config(folder: Path) -> dict[str, Any]:
    """config.json, with one name in `architectures`. Raises `StartupError` for other models."""
    path = folder / "config.json"
    config = read_model_config(folder)
    name = _architecture_name(config, path)
    if problem := _unknown_variant(config, ARCHITECTURES[name]):
        raise StartupError(f"{path} is not supported: {problem}")
    return config | {"architectures": [name]}


def _architecture_name(config: dict[str, Any], path: Path) -> str:
    parts = config, config.get("text_config") or {}
    model_types = [str(part["model_type"]) for part in parts if part.get("model_type")]
    if lookalike := next(filter(None, map(_LOOKALIKES.get, model_types)), None):
        raise StartupError(f"{path} describes {lookalike}; Baton does not serve it")

    stated = config.get("architectures") or []
    if not isinstance(stated, list):
        raise StartupError(f"{path} is not supported: architectures must be a list")
    model_type = config.get("model_type")
    implied = [name for name, each in ARCHITECTURES.items() if each.model_types[0] == model_type]
    name = str((stated or implied or [model_type])[0])
    if name not in ARCHITECTURES:
        raise StartupError(
            f"{path} names the unknown architecture {name}; Baton serves {', '.join(ARCHITECTURES)}"
        )
    if others := [each for each in model_types if each not in ARCHITECTURES[name].model_types]:
        raise StartupError(f"{path} names two models: {name}, and model_type {others[0]}")
    return name


def _unknown_variant(config: dict[str, Any], architecture: Architecture) -> str | None:
    """Of attention or of RoPE. The engine checks the values of all the other keys."""
    if key := next(filter(config.get, architecture.variants), None):
        return f"{key}: Baton does not serve this variant of the architecture"

    layer_types = config.get("layer_types")
    known = architecture.layer_types
    if isinstance(layer_types, list) and any(each not in known for each in layer_types):
        return f"layer_types: this architecture has only {' or '.join(known)}"

    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if isinstance(rope := config.get(key), dict):
        rope_type = rope.get("rope_type") or rope.get("type", "default")
        if rope_type not in ROPE_TYPES:
            return f"{key}: the type {rope_type} is none of {', '.join(ROPE_TYPES)}"
    return None
