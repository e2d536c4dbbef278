"""A model family, as data: all that generic code knows of an architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton_engine.models.config import DecoderConfig
from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.weights.loader import Loader


@dataclass(frozen=True)
class ModelFamily:
    architecture: str  # SGLang and vLLM go by this
    model_types: tuple[str, ...]  # and transformers by these; the first implies the architecture
    config: type[DecoderConfig]
    build: Callable[[Loader, Any, BuildOptions], Decoder]
    has_fp8_kv_cache: bool = False
    # Matrices that its FP8 checkpoints leave as they are, without saying so.
    unquantised: tuple[str, ...] = ("embed_tokens", "lm_head", "router.layer")
