"""Tokens on their way to the experts, and their form on the wire."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from baton_kernels import Activations, Quantised, take_rows


@dataclass(frozen=True, slots=True)
class RoutedTokens:
    x: Activations  # [T, hidden]
    slots: Tensor  # [T, count] int32: of the chosen experts, over all ranks; −1 is none
    weights: Tensor  # [T, count] float32

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(take_rows(self.x, rows), self.slots[rows], self.weights[rows])

    def packed(self) -> Tensor:
        """The fields side by side as int32, so that one collective carries them all."""
        return torch.cat([field.view(torch.int32) for field in self._fields], dim=1)

    def unpack(self, rows: Tensor) -> Self:
        """Views of rows that `packed` made from tokens like these."""
        fields = self._fields
        parts = rows.split([field.shape[1] * field.itemsize // 4 for field in fields], dim=1)
        *x, slots, weights = (part.view(f.dtype) for part, f in zip(parts, fields, strict=True))
        return type(self)(x[0] if isinstance(self.x, Tensor) else Quantised(*x), slots, weights)

    @property
    def _fields(self) -> list[Tensor]:
        x = [self.x] if isinstance(self.x, Tensor) else [self.x.values, self.x.scales]
        return [*x, self.slots, self.weights]
