"""From a folder's config.json to the code that builds its model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_engine.models import granite, llama
from baton_engine.models.config import DecoderConfig
from baton_engine.models.decoder import Decoder, Options
from baton_engine.models.deepseek import model as deepseek
from baton_engine.models.deepseek.config import V3Config, V32Config
from baton_engine.weights.formats import refuse_other_formats
from baton_engine.weights.loader import Loader


class _Family(NamedTuple):
    config: type[DecoderConfig]
    build: Callable[[Loader, Any, Options], Decoder]
    model_types: tuple[str, ...]  # transformers goes by these, and SGLang by the architecture


_FAMILIES = {
    # Some copies of V3.2 say deepseek_v3, for the sake of older versions of transformers.
    "DeepseekV32ForCausalLM": _Family(V32Config, deepseek.build, ("deepseek_v32", "deepseek_v3")),
    "DeepseekV3ForCausalLM": _Family(V3Config, deepseek.build, ("deepseek_v3", "kimi_k2")),
    "GraniteMoeForCausalLM": _Family(granite.GraniteConfig, granite.build, ("granitemoe",)),
    "LlamaForCausalLM": _Family(llama.LlamaConfig, llama.build, ("llama",)),
}


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    raw = read_json(path)
    architecture = _architecture(raw, path)
    refuse_other_formats(folder, raw)
    try:
        return _FAMILIES[architecture].config.model_validate(
            raw | {"architectures": [architecture]}
        )
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        if where.startswith("rope_parameters") and raw.get("rope_scaling"):
            where = where.replace("rope_parameters", "rope_scaling")
        found = "" if isinstance(first["input"], dict) else f", not {json.dumps(first['input'])}"
        raise StartupError(
            f"{path} is not supported: {where or architecture}: {first['msg']}{found}"
        ) from None


def build_model(load: Loader, config: DecoderConfig, options: Options) -> Decoder:
    return _FAMILIES[config.architectures[0]].build(load, config, options)


def _architecture(raw: dict[str, Any], path: Path) -> str:
    model_type = raw.get("model_type")
    implied = [name for name, family in _FAMILIES.items() if family.model_types[0] == model_type]
    architecture = str((raw.get("architectures") or implied or [model_type])[0])
    if architecture not in _FAMILIES:
        raise StartupError(
            f"{path} names the unknown architecture {architecture}; "
            f"Baton serves {', '.join(_FAMILIES)}"
        )
    if model_type not in (None, *_FAMILIES[architecture].model_types):
        raise StartupError(f"{path} names two models: {architecture}, and model_type {model_type}")
    return architecture
