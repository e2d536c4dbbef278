"""Rotary positions with YaRN, in the two pair orders that V3.2 uses."""

import functools
import math

import torch
from torch import Tensor

from .config import CONFIG

_WIDTH = CONFIG.qk_rope_head_dim
_YARN = CONFIG.rope_scaling
SOFTMAX_GAIN = (1 + 0.1 * _YARN.mscale_all_dim * math.log(_YARN.factor)) ** 2


def rotate_interleaved(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate pairs (2i, 2i+1) of x [batch, tokens, heads, width], as attention does."""
    return torch.stack(_rotate(x[..., 0::2], x[..., 1::2], positions), dim=-1).flatten(-2)


def rotate_half_split(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate the leading dimensions of x in pairs (i, i + width/2), as the indexer does."""
    half = _WIDTH // 2
    rotated = _rotate(x[..., :half], x[..., half:_WIDTH], positions)
    return torch.cat([*rotated, x[..., _WIDTH:]], dim=-1)


def _rotate(real: Tensor, imaginary: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None, None] * _frequencies()
    cos = angles.cos().to(real.dtype)
    sin = angles.sin().to(real.dtype)
    return real * cos - imaginary * sin, imaginary * cos + real * sin


@functools.cache
def _frequencies() -> Tensor:
    def pair_that_turns(times: int) -> float:
        wavelength = _YARN.original_max_position_embeddings / times
        return _WIDTH / 2 * math.log(wavelength / math.tau, CONFIG.rope_theta)

    low = math.floor(pair_that_turns(_YARN.beta_fast))
    high = math.ceil(pair_that_turns(_YARN.beta_slow))
    pairs = torch.arange(_WIDTH // 2)
    stretched = ((pairs - low) / (high - low)).clamp(0, 1)
    unscaled = torch.pow(CONFIG.rope_theta, -2 * pairs / _WIDTH)
    return torch.lerp(unscaled, unscaled / _YARN.factor, stretched)
