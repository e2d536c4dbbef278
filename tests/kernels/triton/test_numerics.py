"""Rounding, bit for bit against torch. test_compilation.py checks the instructions a GPU uses."""

import pytest
import torch
import triton
import triton.language as tl

from baton_kernels import fp8, noise
from baton_kernels.gpu import vectors
from baton_kernels.gpu.numerics import store
from baton_kernels.gpu.sampling import gumbel


@triton.jit
def _convert(source, target, count, SIZE: tl.constexpr):
    lanes = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    store(target + lanes, tl.load(source + lanes, lanes < count).to(tl.float32), lanes < count)


@triton.jit
def _noise(keys, out, SIZE: tl.constexpr):
    row, tokens = tl.program_id(0), tl.arange(0, SIZE)
    tl.store(out + row * SIZE + tokens, gumbel(tl.load(keys + row), tokens))


def converted(ops, x, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    ops.target.launch(_convert, (triton.cdiv(len(x), 4096),), x, out, len(x), SIZE=4096)
    return out


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize(
    ("dtype", "codes"),
    [(fp8.DTYPE, (0, 0x7F, torch.uint8)), (torch.bfloat16, (0x3000, 0x4800, torch.int16))],
    ids=["fp8", "bf16"],
)
def test_values_midpoints_and_their_neighbours_round_as_in_torch(exact, dtype, codes):
    stored = torch.arange(*codes[:2]).to(codes[2]).view(dtype)
    values = stored.float()
    middles = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1])])
    x = torch.cat([x, -x])
    assert same_bits(converted(exact, x, dtype), x.to(dtype))
    assert same_bits(converted(exact, stored, torch.float32), values)


@pytest.mark.parametrize("width", [24, 128, 300])
def test_quantisation_is_bit_exact(ops, width):
    x = torch.randn(37, width) * torch.logspace(-7, 4, 37)[:, None]
    x[:4] = 0
    x[1:4, 0] = torch.tensor([448.0, 450.0, -56.0])  # on, and just past, a power of two
    x = x.to(ops.dtype)
    ours = vectors.quantise(ops.target, x)
    for actual, expected in zip((ours.values, ours.scales), fp8.quantise(x), strict=True):
        assert same_bits(actual.flatten().clone(), expected.flatten())


def test_noise_uses_all_64_bits_of_its_key(exact):
    keys = torch.tensor([0, 1, 2**32, -1, -(2**63), 0x123456789ABCDEF])
    out = torch.empty(len(keys), 2048)
    exact.target.launch(_noise, (len(keys),), keys, out, SIZE=2048)
    torch.testing.assert_close(out, noise.gumbel(keys, 2048), rtol=2**-23, atol=1e-12)
