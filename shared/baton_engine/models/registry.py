"""From a folder's config.json to its model family."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_engine.models.config import DecoderConfig
from baton_engine.models.deepseek.model import V3, V32
from baton_engine.models.family import ModelFamily
from baton_engine.models.granite import GRANITE_MOE
from baton_engine.models.llama import LLAMA
from baton_engine.models.mistral import MINISTRAL, MISTRAL
from baton_engine.weights.refusals import refuse_other_formats, unsupported
from baton_engine.weights.schemes.declaration import read_scheme

FAMILIES = {each.architecture: each for each in (V32, V3, GRANITE_MOE, LLAMA, MISTRAL, MINISTRAL)}


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    raw = read_json(path)
    architecture = _architecture(raw, path)
    refuse_other_formats(folder, raw)
    resolved = {"architectures": [architecture], "quantization_config": read_scheme(folder, raw)}
    try:
        return FAMILIES[architecture].config.model_validate(raw | resolved)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        if where.startswith("rope_parameters") and raw.get("rope_scaling"):
            where = where.replace("rope_parameters", "rope_scaling")
        raise unsupported(path, where or architecture, error) from None


def family_of(config: DecoderConfig) -> ModelFamily:
    return FAMILIES[config.architectures[0]]


def _architecture(raw: dict[str, Any], path: Path) -> str:
    model_type = raw.get("model_type")
    implied = [name for name, family in FAMILIES.items() if family.model_types[0] == model_type]
    architecture = str((raw.get("architectures") or implied or [model_type])[0])
    if architecture not in FAMILIES:
        raise StartupError(
            f"{path} names the unknown architecture {architecture}; "
            f"Baton serves {', '.join(FAMILIES)}"
        )
    if model_type not in (None, *FAMILIES[architecture].model_types):
        raise StartupError(f"{path} names two models: {architecture}, and model_type {model_type}")
    return architecture
