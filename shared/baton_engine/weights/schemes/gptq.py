"""GPTQ's scheme, as AutoGPTQ, GPTQModel and AutoRound write it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.transposed import Gptq
from baton_engine.weights.schemes.base import (
    LOWER_CASE,
    NOT_LINEAR,
    Bits,
    GroupSize,
    Scheme,
    check_pattern,
    refused,
)

_SKIP = "-:"


class _Options(BaseModel):
    """What `dynamic` may override for some modules."""

    bits: Bits
    group_size: GroupSize = None
    sym: bool = True
    desc_act: bool = Field(False, exclude=True)
    static_groups: bool = Field(False, exclude=True)
    adapter: Annotated[None, refused("adapters")] = Field(None, exclude=True)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.desc_act and self.group_size and not self.static_groups:
            raise ValueError("desc_act with a group_size scatters each group over the inputs")
        return self


def _pattern(rule: str) -> str:
    return rule.removeprefix(_SKIP).removeprefix("+:")


def _check_rule(rule: str) -> str:
    check_pattern(_pattern(rule))
    return rule


class GptqScheme(_Options, Scheme):
    quant_method: Literal["gptq"]
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], LOWER_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = Field(False, exclude=True)
    pack_dtype: Literal["int32"] = Field("int32", exclude=True)
    lm_head: bool = Field(False, exclude=True)
    modules_in_block_to_quantize: list[list[str]] | None = Field(None, exclude=True)
    # The first rule that matches the start of a module's name applies to it.
    dynamic: dict[Annotated[str, AfterValidator(_check_rule)], _Options] = Field(exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _complete_rules(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rules = raw.get("dynamic") or {}
        if not isinstance(rules, dict) or not all(isinstance(r, dict) for r in rules.values()):
            raise ValueError("dynamic must map patterns to objects")
        completed = {rule: raw if rule.startswith(_SKIP) else raw | rules[rule] for rule in rules}
        return raw | {"dynamic": completed}

    @property
    def formats(self) -> list[WeightFormat]:
        return list(dict.fromkeys(map(self._format, (self, *self.dynamic.values()))))

    def format_of(self, module: str) -> WeightFormat:
        if not self._selects(module):
            return UNQUANTISED
        for rule, options in self.dynamic.items():
            if re.match(_pattern(rule), module):
                return UNQUANTISED if rule.startswith(_SKIP) else self._format(options)
        return self._format(self)

    def _selects(self, module: str) -> bool:
        if module == "lm_head":
            return self.lm_head
        if blocks := self.modules_in_block_to_quantize:
            return any(module.endswith(tuple(names)) for names in blocks)
        return not module.endswith(NOT_LINEAR)

    def _format(self, options: _Options) -> Gptq:
        version = 2 if self.checkpoint_format == "gptq_v2" else 1
        return Gptq(options.bits, options.group_size, options.sym, version)
