"""Rotary position embeddings: the frequencies of each scaling rule, and a table of their angles."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor


class _Rope(BaseModel):
    model_config = ConfigDict(frozen=True)
    limit_note: ClassVar[str] = ""  # why the context is no longer

    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: Literal[1] = 1

    def frequencies(self, width: int) -> Tensor:
        return 1 / self.rope_theta ** (torch.arange(0, width, 2) / width)

    @property
    def scaled_positions(self) -> int:
        """The context that the rule stretches the trained one to, if it implies one."""
        return 0

    @property
    def amplitude(self) -> float:
        """The factor on cosines and sines."""
        return 1

    @property
    def softmax_gain(self) -> float:
        """The further factor that latent attention puts on its scores."""
        return 1

    def table(self, width: int, positions: int, device: torch.device) -> Tensor:
        """[positions, width]: cosines, then sines. Angles are float32, as they were in training."""
        angles = torch.arange(positions)[:, None] * self.frequencies(width)
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude).to(device)


class PlainRope(_Rope):
    rope_type: Literal["default"] = "default"


class DynamicRope(_Rope):
    """Plain, up to `max_position_embeddings`.

    Beyond that, every frequency depends on the sequence's length. A cached key would then depend on
    how the prompt was chunked, so there is no one right answer to serve.
    """

    limit_note: ClassVar[str] = ", beyond which its dynamic rope_scaling rules out a KV cache"

    rope_type: Literal["dynamic"]
    alpha: None = None  # SGLang would apply it at every length


class LinearRope(_Rope):
    rope_type: Literal["linear"]
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt = Field(exclude=True)

    @property
    def scaled_positions(self) -> int:
        return int(self.original_max_position_embeddings * self.factor)

    def frequencies(self, width: int) -> Tensor:
        return super().frequencies(width) / self.factor


class Llama3Rope(_Rope):
    rope_type: Literal["llama3"]
    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def frequencies(self, width: int) -> Tensor:
        plain = super().frequencies(width)
        turns = plain * self.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))


class YarnRope(_Rope):
    """Slow pairs are stretched by `factor`, fast ones are kept, at every prompt length."""

    rope_type: Literal["yarn"]
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True

    @property
    def scaled_positions(self) -> int:
        return int(self.original_max_position_embeddings * self.factor)

    def frequencies(self, width: int) -> Tensor:
        def pair_that_turns(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return width / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low = max(pair_that_turns(self.beta_fast), 0)
        high = min(pair_that_turns(self.beta_slow), width - 1)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        stretched = ((torch.arange(width // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
        plain = super().frequencies(width)
        return torch.lerp(plain, plain / self.factor, stretched)

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    @property
    def softmax_gain(self) -> float:
        return self._magnitude(self.mscale_all_dim or 0) ** 2

    def _magnitude(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))


Rope = PlainRope | DynamicRope | LinearRope | Llama3Rope | YarnRope
