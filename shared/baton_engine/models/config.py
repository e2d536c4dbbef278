"""What every architecture's config.json has, in the spellings of transformers 4 and 5."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from baton_core.errors import StartupError
from baton_core.layout import Layout
from baton_engine.models.rope import PlainRope, Rope
from baton_engine.weights.formats.block_fp8 import Fp8
from baton_engine.weights.schemes import NO_SCHEME, AnyScheme, Scheme

_NO_WINDOW = "config.json's sliding_window has no effect: this architecture attends to every token"
# Modules that read a layer's norms, in any family.
_AFTER_NORMS = ("self_attn.q_proj", "self_attn.q_a_proj", "self_attn.q_b_proj", "mlp.up_proj")

T = TypeVar("T")
# A key that is no part of the fingerprint: it has one value, or the stored tensors show it.
Unlisted = Annotated[T, Field(exclude=True)]


@dataclass(frozen=True)
class ExpertShape:
    """The routed experts of each layer that has any."""

    count: int = 0
    per_token: int = 0
    width: int = 0
    groups: int = 1  # equal and consecutive
    groups_per_token: int = 1


class DecoderConfig(BaseModel):
    """A `Literal` refuses a variant that would otherwise load and compute something else."""

    model_config = ConfigDict(frozen=True)
    default_positions: ClassVar[int] = 2048  # what transformers assumes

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
    quantization_config: AnyScheme | None = None
    dtype: str = "bfloat16"
    is_causal: Unlisted[Literal[True]] = True
    layer_types: Unlisted[list[str] | None] = None
    per_layer_config: Unlisted[None] = None
    warnings: Unlisted[list[str]]  # about keys that do not do what their author may think

    @model_validator(mode="before")
    @classmethod
    def _read_other_spellings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = dict(raw)
        raw.setdefault("max_position_embeddings", cls.default_positions)
        raw["dtype"] = raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"
        if raw.get("hidden_act") == "swish":
            raw["hidden_act"] = "silu"
        rope = _rope_parameters(raw)
        warnings = list(_rope_warnings(raw, rope))
        asks_for_window = raw.get("sliding_window") and raw.get("use_sliding_window", True)
        if asks_for_window and "sliding_window" not in cls.model_fields:
            warnings.append(_NO_WINDOW)
        return raw | {"rope_parameters": rope, "warnings": warnings}

    @field_validator("warnings")
    @classmethod
    def _add_notices(cls, warnings: list[str], info: ValidationInfo) -> list[str]:
        return [*warnings, *(info.data.get("quantization_config") or NO_SCHEME).notices]

    @property
    def stored_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float16": torch.float16}.get(self.dtype, torch.bfloat16)

    @property
    def scheme(self) -> Scheme:
        return self.quantization_config or NO_SCHEME

    @cached_property
    def has_fp8_weights(self) -> bool:
        """Whether FP8 matrices read the norms' results."""
        layers = range(self.num_hidden_layers)
        readers = [f"model.layers.{layer}.{name}" for layer in layers for name in _AFTER_NORMS]
        formats = {*self.scheme.formats, *map(self.scheme.format_of, readers)}
        return all(isinstance(each, Fp8) for each in formats)

    @property
    def draft_layers(self) -> int:
        return 0

    @property
    def other_drafter(self) -> str | None:
        """What the checkpoint holds in place of an MTP layer, which Baton does not run."""
        return None

    @property
    def state_size(self) -> int:
        """The values of a token's residual."""
        return self.hidden_size

    @property
    def extra_rope_values(self) -> int:
        """For each position, if the RoPE tables are too long for the budget's fixed allowance."""
        return 0

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape()

    @property
    def expert_count(self) -> int:
        return self.expert_shape.count

    @property
    def expert_groups(self) -> int:
        return self.expert_shape.groups

    def attention_values(self, head_shards: int) -> int:
        """The most values that attention holds at once on a rank, for each token."""
        raise NotImplementedError

    def has_experts(self, layer: int) -> bool:
        return self.expert_count > 0

    @property
    def sparse_topk(self) -> int:
        """How many positions the selection for a token covers; 0 for dense attention."""
        return 0

    @property
    def context_limit(self) -> int:
        """Some configs count the positions that scaling adds, and some do not."""
        return max(self.max_position_embeddings, self.rope_parameters.scaled_positions)

    def check_layout(self, layout: Layout) -> None:
        """Raise `StartupError` if the model cannot be divided like this."""
        check_divides(self.num_attention_heads, "attention heads", layout.head_shards)


def _rope_parameters(raw: dict[str, Any]) -> dict[str, Any]:
    """Gathered from the same keys as in transformers, and with the same precedence."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError("rope_scaling and rope_parameters must be objects")
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError("rope_parameters differ by layer type")
    positions = raw.get("max_position_embeddings")
    rope = {
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": positions,
        **_stated(raw, "rope_theta", "partial_rotary_factor"),
        **_stated(given, *given),
        **_stated(raw, "original_max_position_embeddings"),
    }
    if rope["rope_type"] not in ("default", "yarn") and rope.get("mscale_all_dim"):
        raise ValueError("mscale_all_dim is applied only with YaRN")
    if rope["rope_type"] == "yarn" and "factor" in given and positions:
        rope.setdefault("factor", positions / rope["original_max_position_embeddings"])
    return rope


def _stated(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if config.get(key) is not None}


def _rope_warnings(raw: dict[str, Any], rope: dict[str, Any]) -> Iterator[str]:
    used = rope.get("rope_theta", PlainRope().rope_theta)
    for stated in (raw, raw.get("rope_parameters")):
        if isinstance(stated, dict) and stated.get("rope_theta") not in (None, used):
            yield (
                f"config.json's rope_theta of {stated['rope_theta']} is overridden, and {used} is "
                "used, as in transformers; give it inside "
                f"{'rope_scaling' if raw.get('rope_scaling') else 'rope_parameters'} to keep it"
            )


def check_divides(count: int, things: str, ranks: int) -> None:
    if count % ranks:
        raise StartupError(
            f"the model's {count} {things} cannot be split over {ranks} ranks; change --tp-size"
        )
