"""NVFP4 and MXFP4: two E2M1 values in a byte, with a scale of one byte for each group."""

from dataclasses import dataclass

import torch

from baton_engine.weights.formats.base import Weight, WeightFormat
from baton_engine.weights.formats.grouped import GroupedEncoding
from baton_engine.weights.formats.stored import StoredMatrices, filled
from baton_kernels import Grouped, fp8
from baton_kernels.grouped import E8M0

_BYTES = (torch.uint8, torch.int8)


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """Groups of 16 with FP8 scales, and one float32 factor for the matrix."""

    codes: str
    factor: str
    is_divisor: bool = False  # whether the factor is stored as its reciprocal

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {self.codes: torch.uint8, "weight_scale": fp8.DTYPE, self.factor: torch.float32}

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype(self.codes) in _BYTES and stored.dtype("weight_scale") == fp8.DTYPE

    def read(self, stored: StoredMatrices) -> Weight:
        codes = stored.rows(self.codes, -(-stored.inputs // 2), _BYTES).view(torch.uint8)
        scales = stored.rows("weight_scale", -(-stored.inputs // 16), (fp8.DTYPE,))
        given = stored.shared_rows(self.factor, 1, stored.outputs)
        factors = filled(
            given.new_empty(given.shape, dtype=torch.float32),
            lambda: given.float().reciprocal() if self.is_divisor else given,
        )
        grouped = Grouped("fp4", stored.inputs, 16, codes, scales, factors=factors)
        return GroupedEncoding.weight_of(grouped)


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """Groups of 32 whose scales are powers of two."""

    codes: str
    scales: str = "weight_scale"

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {self.codes: torch.uint8, self.scales: E8M0}

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype(self.codes) in _BYTES and stored.dtype(self.scales) == E8M0

    def read(self, stored: StoredMatrices) -> Weight:
        codes = stored.rows(self.codes, -(-stored.inputs // 2), _BYTES).view(torch.uint8)
        scales = stored.rows(self.scales, -(-stored.inputs // 32), (E8M0,))
        return GroupedEncoding.weight_of(Grouped("fp4", stored.inputs, 32, codes, scales))
