"""Quantise and pack a matrix as each format's library does, without Baton's own code.

`tests/release/test_quantisers.py` proves that the bytes and the values are the libraries'.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass
class Packed:
    tensors: dict  # by their names within the module
    values: torch.Tensor  # what they stand for, in float32
    scales: torch.Tensor | None = None  # of integers, [outputs, groups]
    zeros: torch.Tensor | None = None  # unsigned, in the same shape


def _groups(weight, size):
    return pad(weight.float(), (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def _ungrouped(groups, weight):
    return groups.flatten(-2)[..., : weight.shape[-1]].contiguous()


def _words(codes, bits, order=None):
    """Along the last axis, with the first code in the least significant bits."""
    count = 32 // bits
    fields = pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    fields = fields[..., order] if order else fields
    return (fields << bits * torch.arange(count)).sum(-1).int()


@dataclass(frozen=True)
class Integers:
    bits: int = 4
    group: int = 32  # or -1
    symmetric: bool = False
    scale_dtype: torch.dtype = torch.float16

    def __call__(self, weight):
        top = 2**self.bits - 1
        groups = _groups(weight, self.group if self.group > 0 else weight.shape[-1])
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        span = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        scales = (span / top).to(self.scale_dtype)
        steps = scales.float()[..., None]
        zeros = (-low / scales).round().clamp(1, top)  # GPTQ's first version has no room for 0
        if self.symmetric:
            zeros = torch.full_like(zeros, (top + 1) // 2)
        codes = (groups / steps + zeros[..., None]).round().clamp(0, top)
        values = _ungrouped((codes - zeros[..., None]) * steps, weight)
        tensors = self.pack(_ungrouped(codes, weight).int(), scales, zeros.int())
        return Packed(tensors, values, scales, zeros.int())


class Awq(Integers):
    def pack(self, codes, scales, zeros):
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": _words(codes.T, 4, order),
            "qzeros": _words(zeros.T, 4, order),
            "scales": scales.T,
        }


@dataclass(frozen=True)
class Gptq(Integers):
    version: int = 1

    def pack(self, codes, scales, zeros):
        inputs = codes.shape[1]
        return {
            "qweight": _words(codes, self.bits).T,
            "qzeros": _words(zeros.T - (self.version == 1) * 1, self.bits),
            "scales": scales.T,
            "g_idx": torch.arange(inputs).int() // (self.group if self.group > 0 else inputs),
        }


class PackQuantized(Integers):
    def pack(self, codes, scales, zeros):
        points = {} if self.symmetric else {"weight_zero_point": _words(zeros.mT, self.bits).mT}
        return points | {
            "weight_packed": _words(codes, self.bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(codes.shape),
        }


class IntQuantized(Integers):
    def pack(self, codes, scales, zeros):
        offset = 2 ** (self.bits - 1)
        points = {} if self.symmetric else {"weight_zero_point": (zeros - offset).to(torch.int8)}
        return points | {"weight": (codes - offset).to(torch.int8), "weight_scale": scales}


@dataclass(frozen=True)
class Fp8:
    strategy: str
    scales: str = "weight_scale"
    scalar_shape: tuple = (1,)

    def __call__(self, weight):
        weight = weight.float()
        outputs, inputs = weight.shape[-2:]
        tiles = {"block": (128, 128), "channel": (1, inputs), "tensor": (outputs, inputs)}
        height, width = tiles[self.strategy]
        by_row = _groups(weight.abs(), width).amax(-1)
        scales = _groups(by_row.mT, height).amax(-1).mT / 448
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., :outputs, :inputs]
        codes = (weight / spread).to(FP8)
        if self.strategy == "tensor":
            scales = scales.reshape(weight.shape[:-2] + self.scalar_shape)
        return Packed({"weight": codes, self.scales: scales}, codes.float() * spread)


def _fp4(weight, size, steps):
    """The bytes and the values, for a scale [..., outputs, groups]."""
    scaled = _groups(weight, size) / steps[..., None]
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # so that they win a tie
    sizes = even_first[(scaled.abs()[..., None] - E2M1[even_first]).abs().argmin(-1)]
    is_negative = scaled < 0
    codes = _ungrouped(sizes + 8 * is_negative, weight).to(torch.uint8)
    values = E2M1[sizes] * (1 - 2 * is_negative) * steps[..., None]
    return codes[..., 0::2] | codes[..., 1::2] << 4, _ungrouped(values, weight)


@dataclass(frozen=True)
class Nvfp4:
    library: str

    def __call__(self, weight):
        factor = weight.float().abs().amax((-2, -1), keepdim=True) / (6 * 448)
        scales = (_groups(weight, 16).abs().amax(-1) / (6 * factor)).to(FP8)
        if self.library == "modelopt":
            codes, values = _fp4(weight, 16, scales.float() * factor)
            tensors = {"weight": codes, "weight_scale_2": factor[..., 0, 0]}
        else:
            codes, values = _fp4(weight, 16, scales.float() / (1 / factor))
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor[..., 0]}
        return Packed(tensors | {"weight_scale": scales}, values)


@dataclass(frozen=True)
class Mxfp4:
    library: str

    def __call__(self, weight):
        exponents = (_groups(weight, 32).abs().amax(-1) / 6).log2().ceil()
        codes, values = _fp4(weight, 32, exponents.exp2())
        scales = (exponents + 127).to(torch.uint8)
        if self.library == "deepseek":
            tensors = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
        else:
            name = "weight" if self.library == "modelopt" else "weight_packed"
            tensors = {name: codes, "weight_scale": scales}
        return Packed(tensors, values)
