"""A model family, as data: all that generic code knows of an architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton_engine.models.config import DecoderConfig
from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.weights.loader import Loader


@dataclass(frozen=True)
class ModelFamily:
    architecture: str  # its name in the core's `ARCHITECTURES`
    config: type[DecoderConfig]
    build: Callable[[Loader, Any, BuildOptions], Decoder]
    has_fp8_kv_cache: bool = False
    # Matrices that its FP8 checkpoints leave as they are, without saying so.
    unquantised: tuple[str, ...] = ("embed_tokens", "lm_head", "router.layer")
    # The prefixes of stored tensors that a model of text has no use for.
    ignored: tuple[str, ...] = ()
