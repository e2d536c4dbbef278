"""FP8 values with one float32 scale for each block of 128 × 128."""

from typing import Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from baton_engine.weights.formats.base import (
    DtypeOf,
    Encoding,
    ReadRows,
    Weight,
    WeightFormat,
    filled,
)
from baton_kernels import Matrix, Ops, fp8

SCALES = "_scale_inv"  # the suffix of the tensor that holds a matrix's scales


class BlockFp8(WeightFormat, Encoding):
    """A weight's parts are its values, and its scales [..., rows, ⌈columns/128⌉]."""

    @property
    def column_block(self) -> int:
        return fp8.BLOCK

    def recognises(self, name: str, dtype_of: DtypeOf) -> bool:
        return dtype_of(name) == fp8.DTYPE

    def read(self, read: ReadRows, names: list[str], shape: tuple[int, ...], rows: range) -> Weight:
        values = read(names, shape, rows)
        grid = tuple(map(fp8.blocks, shape))
        blocks = read([name + SCALES for name in names], grid, range(grid[0])).float()
        block_of_row = torch.arange(rows.start, rows.stop) // fp8.BLOCK
        scales = blocks.new_empty(*values.shape[:2], grid[1])
        return Weight(self, (values, filled(scales, lambda: blocks[:, block_of_row])))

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

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(SCALES) else fp8.DTYPE


BLOCK_FP8 = BlockFp8()


class BlockFp8Config(BaseModel):
    """Its `quantization_config`."""

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Literal[128], Literal[128]]
    activation_scheme: Literal["dynamic"] = Field("dynamic", exclude=True)

    @property
    def format(self) -> WeightFormat:
        return BLOCK_FP8
