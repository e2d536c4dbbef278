"""The scheme of compressed-tensors, which llm-compressor writes."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.block_fp8 import Fp8
from baton_engine.weights.formats.fp4 import Mxfp4, Nvfp4
from baton_engine.weights.formats.integers import PackedIntegers, SignedIntegers
from baton_engine.weights.schemes.base import (
    NOT_LINEAR,
    TEXT_MODEL,
    Bits,
    Fp8KVCache,
    Names,
    Scheme,
    check_group_size,
    check_pattern,
    refused,
)

_PATTERN = "re:"
_FP8 = {"tensor": Fp8("tensor"), "channel": Fp8("channel"), "block": Fp8("block")}
_FP4: dict[int | None, WeightFormat] = {
    16: Nvfp4("weight_packed", "weight_global_scale", is_divisor=True),
    32: Mxfp4("weight_packed"),
}
_Packing = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
]


def _check_targets(targets: list[str]) -> list[str]:
    for target in targets:
        if target.startswith(_PATTERN):
            check_pattern(target.removeprefix(_PATTERN))
    return targets


_Targets = Annotated[Names, AfterValidator(_check_targets)]


class _Weights(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: Bits = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Literal[128], Literal[128]] | None = None
    dynamic: Literal[False] = False
    # "group" would scatter each group over the inputs.
    actorder: Literal["weight", "static", False] | None = None

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        self.format(is_packed=True)
        return self

    def format(self, *, is_packed: bool) -> WeightFormat:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        strategy = self.strategy or implied
        if self.type == "int" and strategy in ("group", "channel"):
            integers = PackedIntegers if is_packed else SignedIntegers
            return integers(self.num_bits, check_group_size(self.group_size), self.symmetric)
        if self.type == "float" and self.symmetric:
            if self.num_bits == 4 and self.group_size in _FP4:
                return _FP4[self.group_size]
            if self.num_bits == 8 and strategy in _FP8:
                return _FP8[strategy]
        raise ValueError(
            f"Baton does not read {'' if self.symmetric else 'asymmetric '}{self.type}"
            f"{self.num_bits} with the strategy {strategy} and the group_size {self.group_size}"
        )


class _Group(BaseModel):
    targets: _Targets
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None
    format: _Packing | None = None

    def weight_format(self, default: _Packing) -> WeightFormat:
        if not self.weights:
            return UNQUANTISED
        packing = self.format or default
        if packing == "mixed-precision":  # as the library chooses
            return self.weights.format(is_packed=not self.input_activations)
        return self.weights.format(is_packed=packing == "pack-quantized")


class CompressedTensorsScheme(Scheme):
    quant_method: Literal["compressed-tensors"]
    sparsity_config: dict[str, Any] | None = Field(None, exclude=True)
    moe_sparsity_config: Annotated[None, refused("expert sparsity")] = Field(None, exclude=True)
    transform_config: Annotated[None, refused("transforms")] = Field(None, exclude=True)
    format: _Packing
    config_groups: dict[str, _Group] = Field(exclude=True)
    ignore: _Targets = Field(default_factory=list)
    kv_cache_scheme: Fp8KVCache | None = Field(None, exclude=True)

    @field_validator("sparsity_config")
    @classmethod
    def _check_sparsity(cls, sparsity: dict[str, Any] | None) -> dict[str, Any] | None:
        """Zeros that are stored like any other weight need nothing."""
        if sparsity and sparsity.get("format") != "dense":
            raise ValueError(f"Baton does not read the sparse format {sparsity.get('format')}")
        return sparsity

    @model_validator(mode="after")
    def _check_embeddings(self) -> Self:
        if isinstance(self.format_of("model.embed_tokens"), Fp8):
            raise ValueError("Baton does not read an embedding table in FP8")
        return self

    @property
    def formats(self) -> list[WeightFormat]:
        return [each.weight_format(self.format) for each in self.config_groups.values()]

    def format_of(self, module: str) -> WeightFormat:
        targets = _targets_for(module, self._patterns)
        if not self._ignored.isdisjoint(targets):
            return UNQUANTISED
        return next((self._by_target[t] for t in targets if t in self._by_target), UNQUANTISED)

    @property
    def quantises_activations(self) -> bool:
        groups = self.config_groups.values()
        return any(each.input_activations or each.output_activations for each in groups)

    @property
    def quantises_kv_cache(self) -> bool:
        return self.kv_cache_scheme is not None

    @property
    def unneeded_tensors(self) -> set[str]:
        return super().unneeded_tensors | {"weight_shape"}

    @cached_property
    def _by_target(self) -> dict[str, WeightFormat]:
        groups = zip(self.config_groups.values(), self.formats, strict=True)
        return {target: format for group, format in groups for target in group.targets}

    @cached_property
    def _ignored(self) -> set[str]:
        return set(self.ignore)

    @cached_property
    def _patterns(self) -> list[str]:
        return sorted(t for t in (*self._by_target, *self.ignore) if t.startswith(_PATTERN))


def _targets_for(module: str, patterns: list[str]) -> list[str]:
    """Those that would match, in the library's order: its name, patterns, and then its class."""
    names = [module, module.removeprefix(f"{TEXT_MODEL}.")]  # a text_config uses the second
    matching = [each for each in patterns if re.match(each.removeprefix(_PATTERN), module)]
    if module.endswith("embed_tokens"):
        return [*names, *matching, "Embedding"]
    return [*names, *matching] if module.endswith(NOT_LINEAR) else [*names, *matching, "Linear"]
