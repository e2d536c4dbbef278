"""FP8 values with one float32 scale for each block of 128 × 128, and with coarser scales."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from baton_engine.weights.formats.base import Encoding, Weight, WeightFormat
from baton_engine.weights.formats.stored import FLOATS, StoredMatrices, filled
from baton_kernels import Matrix, Ops, fp8
from baton_kernels.grouped import E8M0

SCALES = "_scale_inv"  # DeepSeek's suffix for the tensor that holds a matrix's scales


class BlockFp8Encoding(Encoding):
    """A weight's parts are its values, and its scales [..., rows, ⌈columns/128⌉]."""

    @property
    def column_block(self) -> int:
        return fp8.BLOCK

    def take_columns(self, weight: Weight, columns: range) -> Weight:
        values, scales = weight.parts
        blocks = slice(columns.start // fp8.BLOCK, fp8.blocks(columns.stop))
        return Weight(self, (values[..., columns.start : columns.stop], scales[..., blocks]))

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        values, scales = weight.parts
        widened = values.new_empty(values.shape, dtype=dtype)
        return filled(widened, lambda: fp8.dequantise(values, scales))

    def pack(self, weight: Weight, ops: Ops) -> Matrix:
        return ops.pack(*weight.parts)


_ENCODING = BlockFp8Encoding()


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """The scale of a channel or a tensor is repeated for each block of 128 columns."""

    scaled_by: Literal["block", "channel", "tensor"]
    scales: str = "weight_scale"

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {"weight": fp8.DTYPE, self.scales: torch.float32}

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype("weight") == fp8.DTYPE and stored.dtype(self.scales) is not None

    def read(self, stored: StoredMatrices) -> Weight:
        values = stored.rows("weight", stored.inputs, (fp8.DTYPE,))
        blocks = fp8.blocks(stored.inputs)
        if self.scaled_by == "block":
            scales = stored.shared_rows(self.scales, blocks, fp8.BLOCK, (*FLOATS, E8M0))
        elif self.scaled_by == "channel":
            scales = stored.rows(self.scales, 1)
        else:
            scales = stored.shared_rows(self.scales, 1, stored.outputs)
        spread = values.new_empty(*values.shape[:-1], blocks, dtype=torch.float32)
        return Weight(_ENCODING, (values, filled(spread, lambda: _as_floats(scales))))


def _as_floats(scales: Tensor) -> Tensor:
    return torch.exp2(scales - 127.0) if scales.dtype == E8M0 else scales


BLOCK_FP8 = Fp8("block", "weight" + SCALES)
