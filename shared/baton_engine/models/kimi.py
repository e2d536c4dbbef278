"""Kimi-K2.5's text model: DeepSeek-V3, stored beside a vision tower. K2 is V3 even by name."""

from dataclasses import replace

from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.models.deepseek import model as deepseek
from baton_engine.models.deepseek.config import V3Config
from baton_engine.weights.loader import Loader
from baton_engine.weights.schemes.base import TEXT_MODEL


class KimiK25Config(V3Config):
    @property
    def latent_norm_eps(self) -> float:
        """As in SGLang and vLLM."""
        return self.rms_norm_eps


def build(load: Loader, config: KimiK25Config, options: BuildOptions) -> Decoder:
    return deepseek.build(load / TEXT_MODEL, config, options)


KIMI_K25 = replace(
    deepseek.V3,
    architecture="KimiK25ForConditionalGeneration",
    config=KimiK25Config,
    build=build,
    ignored=("vision_tower.", "mm_projector."),
)
