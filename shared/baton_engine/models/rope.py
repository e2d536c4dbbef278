"""Rotary position embeddings: the frequencies of each scaling rule, and a table of their angles."""

import math
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor


class _Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_theta: float = 10_000
    partial_rotary_factor: Literal[1] = 1

    def frequencies(self, width: int) -> Tensor:
        return 1 / self.rope_theta ** (torch.arange(0, width, 2) / width)

    @property
    def amplitude(self) -> float:
        """The factor on cosines and sines."""
        return 1

    @property
    def softmax_gain(self) -> float:
        """DeepSeek's further factor on attention scores."""
        return 1

    def table(self, width: int, positions: int, device: torch.device) -> Tensor:
        """[positions, width]: cosines, then sines. Angles are float32, as they were in training."""
        angles = torch.arange(positions)[:, None] * self.frequencies(width)
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude).to(device)


class PlainRope(_Rope):
    rope_type: Literal["default"] = "default"


class LinearRope(_Rope):
    rope_type: Literal["linear"]
    factor: float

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
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: Literal[True] = True

    def frequencies(self, width: int) -> Tensor:
        def pair_that_turns(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return width / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(self.beta_slow)), width - 1)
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


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope
