"""Mistral: Llama with a sliding window. Ministral has the window in only some of its layers."""

from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from baton_engine.models import llama
from baton_engine.models.family import ModelFamily


class MistralConfig(llama.LlamaConfig):
    default_positions: ClassVar[int] = 131_072

    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: list[str] | None = None  # listed in the fingerprint, unlike its parent's

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if self.layer_types is None:
            return self
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        if "sliding_attention" in self.layer_types and self.sliding_window is None:
            raise ValueError("layer_types has sliding_attention, but sliding_window is null")
        return self

    def window_of(self, layer: int) -> int | None:
        if self.layer_types and self.layer_types[layer] == "full_attention":
            return None
        return self.sliding_window


MISTRAL = ModelFamily("MistralForCausalLM", MistralConfig, llama.build)
MINISTRAL = ModelFamily("MinistralForCausalLM", MistralConfig, llama.build)
