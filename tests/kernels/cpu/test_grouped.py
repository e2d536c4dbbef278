"""Products with weights of integers and of FP4."""

import pytest
import torch

from baton_kernels import Grouped, fp8
from baton_kernels.cpu import CpuOps
from baton_kernels.grouped import BITS, BLOCK, E8M0

# The code, the group, the scales' type, and whether there are zeros and factors.
KINDS = {
    "int4": ("int4", 32, torch.bfloat16, True, False),
    "awq": ("int4", 128, torch.float16, True, False),
    "int4-symmetric": ("int4", 64, torch.float32, False, False),
    "int8": ("int8", 32, torch.bfloat16, False, False),
    "int8-by-channel": ("int8", 1000, torch.float16, True, False),
    "nvfp4": ("fp4", 16, fp8.DTYPE, False, True),
    "mxfp4": ("fp4", 32, E8M0, False, False),
}
any_kind = pytest.mark.parametrize("kind", KINDS)


def grouped(kind, *shape):
    code, group, scale_dtype, has_zeros, has_factors = KINDS[kind]
    *rows, inputs = shape
    by_group = *rows, -(-inputs // group)
    codes = torch.randint(256, (*rows, -(-inputs * BITS[code] // 8)), dtype=torch.uint8)
    if scale_dtype == E8M0:
        scales = torch.randint(120, 124, by_group, dtype=E8M0)
    else:
        scales = (torch.randn(by_group) / 2 ** BITS[code]).to(scale_dtype)
    zeros = torch.randint(256, by_group, dtype=torch.uint8) if has_zeros else None
    factors = 0.5 + torch.rand(*rows, 1) if has_factors else None
    return Grouped(code, inputs, group, codes, scales, zeros, factors)


def as_multiplied(ops, x, code):
    """In bfloat16, each block of inputs is rounded to integers of twice the weights' bits."""
    if ops.dtype == torch.float32:
        return x
    largest, block = 2 ** (2 * BITS[code] - 1) - 1, BLOCK[code]
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    highest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    rounded = (blocks * (torch.tensor(float(largest)) / highest)).round() * (highest / largest)
    return rounded.flatten(-2)[..., : x.shape[-1]]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@any_kind
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 70, 256), (13, 33, 301)])
def test_linear_and_embed(ops, reference, kind, tokens, outputs, inputs):
    weight, x = grouped(kind, outputs, inputs), torch.randn(tokens, inputs + 3)[:, 3:]
    ours, plain = ops.pack_grouped(weight), reference.pack_grouped(weight)
    assert_close(ops.linear(x, ours), reference.linear(as_multiplied(ops, x, weight.code), plain))
    rows = torch.randint(outputs, (5,)).int()
    assert_close(ops.embed(ours, rows), weight.dequantise()[rows])


@any_kind
def test_the_extreme_codes_and_inputs_do_not_overflow(ops, reference, kind):
    weight = grouped(kind, 4, 64)
    weight.codes.fill_(0x77 if weight.code == "fp4" else 0xFF)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    assert_close(ops.linear(x, ops.pack_grouped(weight)), x @ weight.dequantise().T)


@pytest.mark.parametrize("kind", ["int4", "int8", "nvfp4"])
def test_a_row_has_the_same_bits_in_any_batch_and_shard(ops, kind):
    weight, x = grouped(kind, 150, 160), torch.randn(23, 160)
    whole = ops.linear(x, ops.pack_grouped(weight))
    shard = ops.pack_grouped(weight.map(lambda part: part[37:90]))
    for count in range(1, 8):
        assert torch.equal(ops.linear(x[9 : 9 + count], shard), whole[9 : 9 + count, 37:90])


def test_experts_are_their_own_products_even_if_their_codes_differ(ops):
    shapes = {"int4": (3, 40, 96), "int8": (3, 40, 96), "nvfp4": (3, 96, 40)}
    stacks = [grouped(kind, *shape) for kind, shape in shapes.items()]
    x, chosen = torch.randn(7, 96), torch.randint(3, (7, 1)).int()
    total = ops.experts(x, chosen, torch.ones(7, 1), *map(ops.pack_grouped, stacks))
    for row, expert in enumerate(chosen[:, 0]):
        gate, up, down = (ops.pack_grouped(s.map(lambda part, e=expert: part[e])) for s in stacks)
        inner = ops.swiglu(x[row : row + 1], gate, up)
        assert_close(
            inner[0], torch.nn.functional.silu(ops.linear(x, gate)[row]) * ops.linear(x, up)[row]
        )
        assert torch.equal(total[row], ops.linear(inner, down)[0])


def test_linear_per_head(ops, reference):
    weight, x = grouped("awq", 3, 20, 136), torch.randn(4, 3, 136)
    expected = reference.linear_per_head(
        as_multiplied(ops, x, "int4"), reference.pack_grouped(weight)
    )
    assert_close(ops.linear_per_head(x, ops.pack_grouped(weight)), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_rounding_does_not_hide_a_value_that_is_not_finite(ops, kind, value):
    x = torch.randn(2, 64)
    x[0, 41] = value
    out = ops.linear(x, ops.pack_grouped(grouped(kind, 9, 64)))
    assert out.isfinite().any(1).tolist() == [False, True]


@any_kind
def test_weights_stay_as_small_as_they_came(kind):
    ops, weight = CpuOps(torch.bfloat16), grouped(kind, 2, 64, 256)
    on_meta = weight.map(lambda part: part.to("meta"))
    assert ops.pack_grouped(weight).nbytes == ops.pack_grouped(on_meta).nbytes == weight.nbytes


def test_a_group_that_ends_inside_a_block_is_refused():
    codes, scales = torch.zeros(4, 48, dtype=torch.uint8), torch.ones(4, 2)
    with pytest.raises(ValueError, match="multiples of 32, not 48"):
        CpuOps(torch.bfloat16).pack_grouped(Grouped("int4", 96, 48, codes, scales))
