"""What every format of integers or of FP4 becomes once it is read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton_engine.weights.formats.base import Encoding, Weight
from baton_engine.weights.formats.stored import filled
from baton_kernels import Grouped, Matrix, Ops
from baton_kernels.grouped import BITS, BLOCK, Code


@dataclass(frozen=True)
class GroupedEncoding(Encoding):
    """A weight's parts are the tensors of a `Grouped`, without those that it lacks."""

    code: Code
    inputs: int
    group: int
    scale_dtype: torch.dtype
    has_zeros: bool
    has_factors: bool

    @classmethod
    def weight_of(cls, grouped: Grouped) -> Weight:
        encoding = cls(
            grouped.code,
            grouped.inputs,
            grouped.group,
            grouped.scales.dtype,
            has_zeros=grouped.zeros is not None,
            has_factors=grouped.factors is not None,
        )
        parts = grouped.codes, grouped.scales, grouped.zeros, grouped.factors
        return Weight(encoding, tuple(part for part in parts if part is not None))

    @property
    def column_block(self) -> int:
        return BLOCK[self.code] if self.group >= self.inputs else self.group

    def take_columns(self, weight: Weight, columns: range) -> Weight:
        whole = self._grouped(weight)
        per_byte = 8 // BITS[self.code]
        groups = slice(columns.start // self.group, -(-columns.stop // self.group))
        part = replace(
            whole,
            inputs=len(columns),
            codes=whole.codes[..., columns.start // per_byte : -(-columns.stop // per_byte)],
            scales=whole.scales[..., groups],
            zeros=None if whole.zeros is None else whole.zeros[..., groups],
        )
        return self.weight_of(part)

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        grouped = self._grouped(weight)
        return filled(grouped.codes.new_empty(grouped.shape, dtype=dtype), grouped.dequantise)

    def pack(self, weight: Weight, ops: Ops) -> Matrix:
        return ops.pack_grouped(self._grouped(weight))

    def _grouped(self, weight: Weight) -> Grouped:
        codes, scales, *others = weight.parts
        zeros = others[0] if self.has_zeros else None
        factors = others[-1] if self.has_factors else None
        return Grouped(self.code, self.inputs, self.group, codes, scales, zeros, factors)
