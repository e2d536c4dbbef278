"""NVIDIA ModelOpt's scheme, in the keys of hf_quant_config.json or of config.json."""

import fnmatch
import re
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.block_fp8 import Fp8
from baton_engine.weights.formats.fp4 import Mxfp4, Nvfp4
from baton_engine.weights.schemes.base import NOT_LINEAR, Fp8KVCache, Names, Scheme

_MIXED = "MIXED_PRECISION"
_NVFP4 = Nvfp4("weight", "weight_scale_2")
_MXFP4 = Mxfp4("weight")
# Each algorithm's weight format and group size.
_ALGORITHMS: dict[str, tuple[WeightFormat, int | None]] = {
    "FP8": (Fp8("tensor"), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Fp8("channel"), None),
    "FP8_PB_WO": (Fp8("block"), 128),
    "NVFP4": (_NVFP4, 16),
    "W4A16_NVFP4": (_NVFP4, 16),
    "MXFP4": (_MXFP4, 32),
    "W4A16_MXFP4": (_MXFP4, 32),
    "W4A8_MXFP4_FP8": (_MXFP4, 32),
}
_WEIGHT_ONLY = ("FP8_PB_WO", "W4A16_NVFP4", "W4A16_MXFP4")


class _Algorithm(BaseModel):
    quant_algo: str
    group_size: int | None = Field(None, exclude=True)

    def check(self) -> None:
        if self.quant_algo not in _ALGORITHMS:
            raise ValueError(
                f"quant_algo must be one of {', '.join(_ALGORITHMS)}, not {self.quant_algo}"
            )
        needed = _ALGORITHMS[self.quant_algo][1]
        if needed and self.group_size not in (None, needed):
            raise ValueError(
                f"{self.quant_algo} needs a group_size of {needed}, not {self.group_size}"
            )

    @property
    def format(self) -> WeightFormat:
        return _ALGORITHMS[self.quant_algo][0]


class ModelOptScheme(_Algorithm, Scheme):
    quant_method: Literal["modelopt"]
    exclude_modules: Names = Field(  # globs
        default_factory=lambda: ["lm_head"],
        validation_alias=AliasChoices("exclude_modules", "ignore"),
    )
    quantized_layers: dict[str, _Algorithm] = Field(default_factory=dict, exclude=True)
    kv_cache_quant_algo: Literal["FP8"] | None = Field(None, exclude=True)
    kv_cache_scheme: Fp8KVCache | None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, raw: dict[str, Any]) -> dict[str, Any]:
        nested = raw.get("quantization")
        return raw | nested if isinstance(nested, dict) else raw

    @model_validator(mode="after")
    def _check_algorithms(self) -> Self:
        if not self._algorithms:
            raise ValueError(f"{_MIXED} needs quantized_layers")
        for algorithm in self._algorithms:
            algorithm.check()
        return self

    @property
    def formats(self) -> list[WeightFormat]:
        return [each.format for each in self._algorithms]

    def format_of(self, module: str) -> WeightFormat:
        # A list may name a parent, such as all of a layer's experts.
        parts = module.split(".")
        names = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
        if module.endswith(NOT_LINEAR) or any(map(self._excluded.match, names)):
            return UNQUANTISED
        if self.quant_algo != _MIXED:
            return self.format
        listed = (self.quantized_layers[name] for name in names if name in self.quantized_layers)
        return next((each.format for each in listed), UNQUANTISED)

    @property
    def quantises_activations(self) -> bool:
        return any(each.quant_algo not in _WEIGHT_ONLY for each in self._algorithms)

    @property
    def quantises_kv_cache(self) -> bool:
        return bool(self.kv_cache_quant_algo or self.kv_cache_scheme)

    @cached_property
    def _algorithms(self) -> list[_Algorithm]:
        """One of each kind."""
        if self.quant_algo != _MIXED:
            return [_Algorithm(quant_algo=self.quant_algo, group_size=self.group_size)]
        layers = self.quantized_layers.values()
        return list({(each.quant_algo, each.group_size): each for each in layers}.values())

    @cached_property
    def _excluded(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, ["", *self.exclude_modules])))
