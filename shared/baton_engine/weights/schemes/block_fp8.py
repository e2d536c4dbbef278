"""DeepSeek's scheme: FP8 in blocks of 128 × 128, and perhaps routed experts in MXFP4."""

from typing import ClassVar, Literal

from pydantic import Field

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.block_fp8 import BLOCK_FP8, Fp8
from baton_engine.weights.formats.fp4 import Mxfp4
from baton_engine.weights.schemes.base import Names, Scheme

# DeepSeek-V4 calls every scale by this name.
_V4_FP8 = Fp8("block", "scale")
_MXFP4 = Mxfp4("weight", "scale")


class BlockFp8Scheme(Scheme):
    """Released workers compare the first three fields, as text."""

    lists_every_skip: ClassVar[bool] = False

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Literal[128], Literal[128]]
    activation_scheme: Literal["dynamic"] = Field("dynamic", exclude=True)
    expert_dtype: Literal["fp8", "fp4"] | None = Field(None, exclude=True)
    modules_to_not_convert: Names = Field(default_factory=list)

    @property
    def formats(self) -> list[WeightFormat]:
        return [BLOCK_FP8, _V4_FP8, *([_MXFP4] if self.expert_dtype == "fp4" else [])]

    def format_of(self, module: str) -> WeightFormat:
        dotted = f".{module}."
        if any(f".{name}." in dotted for name in self.modules_to_not_convert):
            return UNQUANTISED
        return _MXFP4 if self.expert_dtype == "fp4" and ".experts." in module else BLOCK_FP8
