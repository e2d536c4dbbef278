"""What every architecture's config.json has, in the spellings of transformers 4 and 5."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from baton_core.errors import StartupError
from baton_core.layout import Layout
from baton_engine.models.rope import PlainRope, Rope


class Fp8Config(BaseModel):
    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Literal[128], Literal[128]]


class DecoderConfig(BaseModel):
    """A `Literal` refuses a variant that would otherwise load and compute something else."""

    model_config = ConfigDict(frozen=True)

    architectures: list[str]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_parameters: Annotated[Rope, Field(discriminator="rope_type")] = PlainRope()
    quantization_config: Fp8Config | None = None
    dtype: str = "bfloat16"

    @model_validator(mode="before")
    @classmethod
    def _read_older_spellings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rope = dict(raw.get("rope_parameters") or raw.get("rope_scaling") or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("rope_theta", raw.get("rope_theta", PlainRope().rope_theta))
        rope.setdefault("original_max_position_embeddings", raw.get("max_position_embeddings"))
        dtype = raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"
        return raw | {"rope_parameters": rope, "dtype": dtype}

    @property
    def stored_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float16": torch.float16}.get(self.dtype, torch.bfloat16)

    def check_layout(self, layout: Layout) -> None:
        """Raise `StartupError` if the model cannot be divided like this."""
        check_divides(self.num_attention_heads, "attention heads", layout.head_shards)


def check_divides(count: int, things: str, ranks: int) -> None:
    if count % ranks:
        raise StartupError(
            f"the model's {count} {things} cannot be split over {ranks} ranks; change --tp-size"
        )
