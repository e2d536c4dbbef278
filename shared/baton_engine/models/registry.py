"""From a folder's config.json to the code that builds its model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_engine.models import granite, llama
from baton_engine.models.config import DecoderConfig
from baton_engine.models.decoder import Decoder, Options
from baton_engine.models.deepseek import model as deepseek
from baton_engine.models.deepseek.config import V3Config, V32Config
from baton_engine.weights.loader import Loader

_Builder = Callable[[Loader, Any, Options], Decoder]
_ARCHITECTURES: dict[str, tuple[type[DecoderConfig], _Builder]] = {
    "DeepseekV32ForCausalLM": (V32Config, deepseek.build),
    "DeepseekV3ForCausalLM": (V3Config, deepseek.build),
    "GraniteMoeForCausalLM": (granite.GraniteConfig, granite.build),
    "LlamaForCausalLM": (llama.LlamaConfig, llama.build),
}


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    raw = read_json(path)
    architecture = str((raw.get("architectures") or [None])[0])
    if architecture not in _ARCHITECTURES:
        raise StartupError(
            f"{path} names the unknown architecture {architecture}; "
            f"Baton serves {', '.join(_ARCHITECTURES)}"
        )
    config_type, _ = _ARCHITECTURES[architecture]
    try:
        return config_type.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise StartupError(
            f"{path} is not supported: {where or architecture}: {first['msg']}"
        ) from None


def build_model(load: Loader, config: DecoderConfig, options: Options) -> Decoder:
    _, build = _ARCHITECTURES[config.architectures[0]]
    return build(load, config, options)
