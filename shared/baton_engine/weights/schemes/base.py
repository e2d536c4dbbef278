"""What every quantisation scheme answers, and the types that their keys share."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from baton_engine.weights.formats.base import UNQUANTISED, WeightFormat
from baton_engine.weights.formats.block_fp8 import BLOCK_FP8
from baton_engine.weights.formats.stored import StoredMatrices
from baton_kernels.grouped import BLOCK

# Quantisers take the `nn.Linear` modules of a transformers model, which these are not.
NOT_LINEAR = ("embed_tokens", "mlp.gate", "router")
# The module that holds the decoder, in a checkpoint that also has a vision tower.
TEXT_MODEL = "language_model"

_ACTIVATION_TENSORS = ("input_scale", "input_global_scale", "input_zero_point", "output_scale")
_KV_TENSORS = ("q_scale", "k_scale", "v_scale")
_ACTIVATION_NOTICE = (
    "the checkpoint also quantises activations, but Baton uses only its weights, so "
    "log-probabilities differ a little from those of an engine that applies its activation scales"
)
_KV_NOTICE = (
    "the checkpoint's scales for an FP8 KV cache are not used; --kv-cache-dtype sets the KV "
    "cache's type"
)


class Scheme(BaseModel):
    """A `quantization_config`. This base class stands for a checkpoint without one.

    Workers compare the fields that are not excluded. The digest covers what the tensors show.
    """

    model_config = ConfigDict(frozen=True)
    lists_every_skip: ClassVar[bool] = True

    @property
    def formats(self) -> list[WeightFormat]:
        """All that it declares."""
        return []

    def format_of(self, module: str) -> WeightFormat:
        """As it is declared."""
        return UNQUANTISED

    def stored_format(self, stored: StoredMatrices) -> WeightFormat:
        """The tensors have the last word, since tools often leave an MTP layer as they found it."""
        declared = self.format_of(stored.module)
        for candidate in (declared, *self.formats, BLOCK_FP8, UNQUANTISED):
            if candidate.recognises(stored):
                return candidate
        return declared  # reading it then names the tensor that is missing or of another type

    @property
    def quantises_activations(self) -> bool:
        return False

    @property
    def quantises_kv_cache(self) -> bool:
        return False

    @property
    def unneeded_tensors(self) -> set[str]:
        """By the last part of their names."""
        activations = _ACTIVATION_TENSORS if self.quantises_activations else ()
        return {*activations, *(_KV_TENSORS if self.quantises_kv_cache else ())}

    @property
    def notices(self) -> list[str]:
        activations = [_ACTIVATION_NOTICE] if self.quantises_activations else []
        return activations + ([_KV_NOTICE] if self.quantises_kv_cache else [])


NO_SCHEME = Scheme()


class Fp8KVCache(BaseModel):
    """The one `kv_cache_scheme` that is close enough to Baton's own KV cache to do without."""

    num_bits: Literal[8]
    type: Literal["float"]
    symmetric: Literal[True] = True


def check_group_size(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size <= 0 or size % BLOCK["int4"]:
        raise ValueError(f"group_size must be -1 or a multiple of {BLOCK['int4']}")
    return size


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern} is not a regular expression: {error}") from None
    return pattern


Bits = Literal[4, 8]
GroupSize = Annotated[int | None, AfterValidator(check_group_size)]
Names = Annotated[list[str], BeforeValidator(lambda names: names or []), Field(exclude=True)]
LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def refused(feature: str) -> Any:
    """A validator for a key that may only be empty."""

    def check(value: object) -> None:
        if value:
            raise ValueError(f"Baton does not apply {feature}")

    return BeforeValidator(check)
