"""What the integer formats share, and the two of compressed-tensors, which keep rows as rows."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from baton_engine.weights.formats.base import Weight, WeightFormat
from baton_engine.weights.formats.grouped import GroupedEncoding
from baton_engine.weights.formats.stored import StoredMatrices, filled
from baton_kernels import Grouped
from baton_kernels.grouped import DEFAULT_ZERO, ZERO_STEPS, Code, join_nibbles

WORDS = (torch.int32,)


@dataclass(frozen=True)
class Integers(WeightFormat):
    bits: Literal[4, 8]
    group_size: int | None  # None if a whole row has one scale
    symmetric: bool

    @property
    def code(self) -> Code:
        return "int4" if self.bits == 4 else "int8"

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def words(self, codes: int) -> int:
        return -(-codes // self.per_word)

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def weight(self, inputs: int, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Weight:
        """From unsigned codes as bytes or words [..., out, any], and whole unsigned zeros."""
        codes = codes.view(torch.uint8)[..., : -(-inputs * self.bits // 8)]
        steps = None
        if zeros is not None:
            steps = filled(_bytes_like(zeros), lambda: zeros * ZERO_STEPS[self.code])
        group = min(self.group_size or inputs, inputs)
        return GroupedEncoding.weight_of(Grouped(self.code, inputs, group, codes, scales, steps))

    def field_of(self, words: Tensor, places: Tensor) -> Tensor:
        """The unsigned code at a place in each word, counted from the least significant."""
        shifts = (places * self.bits).int()
        return filled(_bytes_like(words), lambda: (words >> shifts) & (2**self.bits - 1))


class PackedIntegers(Integers):
    """Unsigned codes in int32 words along the inputs, and zeros in words along the outputs."""

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {"weight_packed": torch.int32, "weight_zero_point": torch.int32}

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype("weight_packed") == torch.int32

    def read(self, stored: StoredMatrices) -> Weight:
        groups = self.groups(stored.inputs)
        codes = stored.rows("weight_packed", self.words(stored.inputs), WORDS)
        zeros = None
        if not self.symmetric:
            words = stored.shared_rows("weight_zero_point", groups, self.per_word, WORDS)
            outputs = torch.arange(stored.own_outputs.start, stored.own_outputs.stop)
            zeros = self.field_of(words, outputs[:, None] % self.per_word)
        return self.weight(stored.inputs, codes, stored.rows("weight_scale", groups), zeros)


class SignedIntegers(Integers):
    """An int8 for each weight and each zero, even if four bits would hold it."""

    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {"weight": torch.int8, "weight_zero_point": torch.int8}

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype("weight") == torch.int8

    def read(self, stored: StoredMatrices) -> Weight:
        groups = self.groups(stored.inputs)
        codes = self._unsigned(stored.rows("weight", stored.inputs, (torch.int8,)))
        if self.bits == 4:
            pairs = codes.new_empty(*codes.shape[:-1], -(-stored.inputs // 2))
            codes = filled(pairs, lambda: join_nibbles(codes))
        zeros = None
        if not self.symmetric:
            zeros = self._unsigned(stored.rows("weight_zero_point", groups, (torch.int8,)))
        return self.weight(stored.inputs, codes, stored.rows("weight_scale", groups), zeros)

    def _unsigned(self, signed: Tensor) -> Tensor:
        if signed.is_meta:
            return _bytes_like(signed)
        return signed.view(torch.uint8) + DEFAULT_ZERO[self.code]  # modulo 256


def _bytes_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.uint8)
