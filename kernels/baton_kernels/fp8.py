"""Block-scaled FP8: e4m3 values, and one float32 scale for every 128 along the last axis."""

import torch
from torch import Tensor
from torch.nn.functional import pad

DTYPE = torch.float8_e4m3fn
BLOCK = 128
_LARGEST = 448.0
_SMALLEST_AMAX = 1e-4


def blocks(width: int) -> int:
    return -(-width // BLOCK)


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Values [..., width] and scales [..., blocks]. Scales are powers of two, as in ue8m0."""
    width = x.shape[-1]
    amax = pad(x.float().abs(), (0, -width % BLOCK)).unflatten(-1, (blocks(width), BLOCK)).amax(-1)
    mantissa, exponent = torch.frexp(amax.clamp(min=_SMALLEST_AMAX) / _LARGEST)
    scales = torch.exp2(exponent - (mantissa == 0.5).float())  # 2^⌈log₂⌉, with no rounded log
    return (x.float() / _spread(scales, width)).clamp(-_LARGEST, _LARGEST).to(DTYPE), scales


def dequantise(values: Tensor, scales: Tensor | None) -> Tensor:
    """As float32. Values without scales are only widened."""
    return values.float() if scales is None else values.float() * _spread(scales, values.shape[-1])


def _spread(scales: Tensor, width: int) -> Tensor:
    return scales.repeat_interleave(BLOCK, dim=-1)[..., :width]
