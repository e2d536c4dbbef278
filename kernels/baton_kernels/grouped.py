"""Weights as small codes, with a scale for each group of consecutive inputs.

weight = (the code's level − zero) × scale × factor. Every format of integers or of FP4 that Baton
loads is brought to this form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

Code = Literal["int4", "int8", "fp4"]

BITS: dict[Code, int] = {"int4": 4, "int8": 8, "fp4": 4}
# A group is a whole number of these, unless it is the only one in its row.
BLOCK: dict[Code, int] = {"int4": 32, "int8": 32, "fp4": 16}
ZERO_STEPS: dict[Code, int] = {"int4": 16, "int8": 1}  # a stored zero is this many times the zero
DEFAULT_ZERO: dict[Code, int] = {"int4": 8, "int8": 128, "fp4": 0}
E8M0 = torch.uint8  # as the type of a scale: 2^(byte − 127)


@dataclass(frozen=True, slots=True)
class Grouped:
    """A matrix [..., out, in]. An integer's level is the unsigned code itself."""

    code: Code
    inputs: int
    group: int  # inputs that share a scale; the last group of a row may be short
    codes: Tensor  # uint8 [..., out, ⌈in·bits/8⌉], with an even input in the low half of its byte
    scales: Tensor  # [..., out, groups]: float32, float16, bfloat16, FP8 or `E8M0`
    zeros: Tensor | None = None  # uint8 [..., out, groups], for integers
    factors: Tensor | None = None  # float32 [..., out, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def nbytes(self) -> int:
        parts = self.codes, self.scales, self.zeros, self.factors
        return sum(part.nbytes for part in parts if part is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            codes=change(self.codes),
            scales=change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
            factors=None if self.factors is None else change(self.factors),
        )

    def dequantise(self) -> Tensor:
        """As float32."""
        codes = self.codes if BITS[self.code] == 8 else split_nibbles(self.codes)
        levels = codes[..., : self.inputs].float()
        if self.code == "fp4":  # E2M1: a sign over 0, 0.5, 1, 1.5, 2, 3, 4 and 6
            signs = 1 - 2 * (levels >= 8).float()
            size = levels % 8
            levels = signs * torch.where(size <= 4, size / 2, torch.where(size < 7, size - 2, 6))
        if self.zeros is None:
            levels = levels - DEFAULT_ZERO[self.code]
        else:
            levels = levels - self._spread(self.zeros.float() / ZERO_STEPS[self.code])
        scales = self.scales.float()
        if self.scales.dtype == E8M0:
            scales = torch.exp2(scales - 127)
        values = levels * self._spread(scales)
        return values if self.factors is None else values * self.factors

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, dim=-1)[..., : self.inputs]


def split_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] → [..., 2n], each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `split_nibbles`. An odd count ends with 0."""
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4
