"""From a folder's config.json to its model family."""

from pathlib import Path

from pydantic import ValidationError

from baton_core.checkpoint import read_served_config
from baton_engine.models.config import DecoderConfig
from baton_engine.models.deepseek.model import V3, V32
from baton_engine.models.deepseek_v4.model import V4
from baton_engine.models.family import ModelFamily
from baton_engine.models.glm import GLM
from baton_engine.models.granite import GRANITE_MOE
from baton_engine.models.kimi import KIMI_K25
from baton_engine.models.llama import LLAMA
from baton_engine.models.mistral import MINISTRAL, MISTRAL
from baton_engine.models.qwen import QWEN2, QWEN3, QWEN3_MOE
from baton_engine.weights.refusals import refuse_other_formats, unsupported
from baton_engine.weights.schemes.declaration import read_scheme

FAMILIES = {
    each.architecture: each
    for each in (
        V32,
        V3,
        V4,
        GLM,
        GRANITE_MOE,
        KIMI_K25,
        LLAMA,
        MINISTRAL,
        MISTRAL,
        QWEN2,
        QWEN3,
        QWEN3_MOE,
    )
}


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    raw = read_served_config(folder)
    [architecture] = raw["architectures"]
    refuse_other_formats(folder, raw)
    resolved = {"quantization_config": read_scheme(folder, raw)}
    try:
        return FAMILIES[architecture].config.model_validate(raw | resolved)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        if where.startswith("rope_parameters") and raw.get("rope_scaling"):
            where = where.replace("rope_parameters", "rope_scaling")
        raise unsupported(path, where or architecture, error) from None


def family_of(config: DecoderConfig) -> ModelFamily:
    return FAMILIES[config.architectures[0]]
