"""AWQ's scheme, in the keys of transformers or of AutoAWQ's quant_config.json."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, field_validator

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.transposed import Awq
from baton_engine.weights.schemes.base import LOWER_CASE, NOT_LINEAR, GroupSize, Names, Scheme


class AwqScheme(Scheme):
    quant_method: Literal["awq"]
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], LOWER_CASE] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    backend: str | None = Field(None, exclude=True)
    lm_head: bool = Field(False, exclude=True)
    modules_to_not_convert: Names = Field(default_factory=list)  # any part of a name

    @field_validator("backend")
    @classmethod
    def _check_backend(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise ValueError("the weights must be packed as AutoAWQ packs them")
        return backend

    @property
    def formats(self) -> list[WeightFormat]:
        return [Awq(self.bits, self.group_size, symmetric=False)]

    def format_of(self, module: str) -> WeightFormat:
        if module.endswith(NOT_LINEAR) or (module == "lm_head" and not self.lm_head):
            return UNQUANTISED
        # Some lists end a name with its dot, so that "mlp.gate." does not match "mlp.gate_proj".
        is_skipped = any(part in f"{module}." for part in self.modules_to_not_convert)
        return UNQUANTISED if is_skipped else self.formats[0]
