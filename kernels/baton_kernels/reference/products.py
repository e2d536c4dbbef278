"""Weights, and their products with activations."""

from contextlib import AbstractContextManager, nullcontext
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels import fp8
from baton_kernels.activations import Activations, unquantised
from baton_kernels.grouped import Grouped
from baton_kernels.operands import Matrix
from baton_kernels.reference.base import BaseOps


class ProductOps(BaseOps):
    def sharing_weights(self, path: str, size: int, contents: str) -> AbstractContextManager[None]:
        """Within the block, `pack` may keep its `size` bytes in a file that other processes map.

        All that name the same `contents` must pack the same weights in the same order.
        """
        return nullcontext()

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Take a checkpoint's weight [..., out, in] into this back end's own memory and layout.

        FP8 comes with float32 scales [..., out, ⌈in/128⌉] and stays FP8. Meta tensors give a meta
        matrix of the same size as the real one.
        """
        device = "meta" if weight.is_meta else self.device
        if scales is None:
            return Matrix(tuple(weight.shape), weight.to(device, self.dtype, copy=True))
        return Matrix(tuple(weight.shape), weight.to(device, copy=True), scales.to(device))

    def pack_grouped(self, weight: Grouped) -> Matrix:
        """`pack` for integers and FP4, which stay as small as they come."""
        device = "meta" if weight.codes.is_meta else self.device
        own = weight.map(lambda part: part.to(device, copy=True).contiguous())
        return Matrix(weight.shape, own.codes, grouped=own)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Rows [T, in] of a matrix that is not FP8, by int32 index."""
        if table.grouped:
            return (
                table.grouped.map(lambda part: part[tokens]).dequantise().to(self.activation_dtype)
            )
        return table.data[tokens].to(self.activation_dtype)

    def input_for(self, x: Activations, weight: Matrix) -> Activations:
        """x in the form in which this back end multiplies it by that matrix, and in no other."""
        return unquantised(x)

    def linear(self, x: Activations, weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        """[T, in] → [T, out], as `dtype` or else as x."""
        x = unquantised(x)
        return (x.float() @ dense(weight).T).to(dtype or x.dtype)

    def linear_per_head(self, x: Tensor, weight: Matrix) -> Tensor:
        """[T, heads, in] → [T, heads, out], each head by its own matrix of the stack."""
        return torch.einsum("thi,hoi->tho", x.float(), dense(weight)).to(x.dtype)

    def merge_heads(self, x: Tensor, weight: Matrix, *, for_fp8: bool = False) -> Activations:
        """`linear_per_head` as [T, heads·out]. `for_fp8` says that only FP8 weights read it."""
        return self.linear_per_head(x, weight).flatten(1)

    def swiglu(self, x: Activations, gate: Matrix, up: Matrix, limit: float = inf) -> Tensor:
        """silu(min(gate·x, limit)) ⊙ clamp(up·x, ±limit): [T, in] → [T, out]."""
        x = unquantised(x)
        return swiglu(x.float(), dense(gate), dense(up), limit).to(x.dtype)


def dense(matrix: Matrix, index: int | slice = slice(None)) -> Tensor:
    if matrix.grouped:
        return matrix.grouped.map(lambda part: part[index]).dequantise()
    return fp8.dequantise(
        matrix.data[index], None if matrix.scales is None else matrix.scales[index]
    )


def swiglu(x: Tensor, gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return functional.silu((x @ gate.T).clamp(max=limit)) * (x @ up.T).clamp(-limit, limit)
