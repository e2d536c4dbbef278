"""Sums, norms and rotations, each of which treats a token's row alone."""

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels.activations import Activations
from baton_kernels.operands import Norm
from baton_kernels.reference.base import BaseOps


class RowwiseOps(BaseOps):
    def scale(self, x: Tensor, factor: float) -> Tensor:
        """factor·x, for x [T, width]."""
        return x * factor

    def add(self, x: Tensor, y: Tensor, factor: float = 1) -> Tensor:
        """x + factor·y, both [T, width]."""
        return x + (y if factor == 1 else y * factor)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x is [T, width]; the weight is float32."""
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_norm(
        self,
        x: Tensor,
        update: Tensor | None,
        factor: float,
        weight: Tensor,
        eps: float,
        *,
        for_fp8: bool = False,
    ) -> tuple[Tensor, Activations]:
        """x + factor·update, and its RMS norm. `for_fp8` says that FP8 weights read the norm."""
        total = x if update is None else self.add(x, update, factor)
        return total, self.rms_norm(total, weight, eps)

    def sum_rows(
        self, rows: Tensor, places: Tensor | None, dtype: torch.dtype, addend: Tensor | None = None
    ) -> Tensor:
        """Σⱼ rows[placesⱼ] as `dtype`, plus the addend. Places are int32 [T, count]; −1 is none.

        Without places, the rows are [T, count, width] already.
        """
        if places is None:
            total = rows.sum(1)
        else:
            total = rows.new_zeros(len(places), rows.shape[1])
            for column in places.T:
                tokens = torch.where(column >= 0)[0]
                total.index_add_(0, tokens, rows[column[tokens]])
        return total.to(dtype) if addend is None else self.add(total.to(dtype), addend)

    def rotate_(self, x: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool) -> None:
        """RoPE, in place, on the first R values of each head of x [T, heads, width].

        A float32 table row [R] holds a position's cosines, then its sines. Pairs are (2i, 2i+1)
        when interleaved, and (i, i+R/2) otherwise.
        """
        width = table.shape[-1]
        cos, sin = table[positions][:, None].chunk(2, dim=-1)
        if interleaved:
            first = x[..., 0:width:2]
            second = x[..., 1:width:2]
        else:
            first = x[..., : width // 2]
            second = x[..., width // 2 : width]
        rotated_first = first * cos - second * sin
        second[:] = second * cos + first * sin
        first[:] = rotated_first


def normalise(x: Tensor, norm: Norm) -> Tensor:
    shape = norm.weight.shape
    if norm.bias is None:
        return functional.rms_norm(x.float(), shape, norm.weight, norm.eps).to(x.dtype)
    return functional.layer_norm(x.float(), shape, norm.weight, norm.bias, norm.eps).to(x.dtype)
