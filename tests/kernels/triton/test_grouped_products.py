"""Products by weights of integers and of FP4."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from baton_kernels import Matrix, fp8
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.products import depth_splits
from baton_kernels.gpu.variants import RecordingTarget
from baton_kernels.grouped import BITS, E8M0, Grouped, join_nibbles
from tests.kernels.triton.operands import assert_close, strided


class Form(NamedTuple):
    code: str
    group: int
    scales: torch.dtype
    zeros: bool = False
    factors: bool = False


AWQ = Form("int4", 128, torch.float16, zeros=True)
NVFP4 = Form("fp4", 16, fp8.DTYPE, factors=True)
MXFP4 = Form("fp4", 32, E8M0)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def grouped(form, *shape):
    *rows, inputs = shape
    by_group = (*rows, -(-inputs // form.group))
    if form.scales == E8M0:
        scales = torch.randint(119, 124, by_group, dtype=E8M0)
    else:  # some are negative, and in FP8 some are subnormal
        scales = (torch.randn(by_group) / 64).to(form.scales)
    codes = random_bytes(*rows, -(-inputs * BITS[form.code] // 8))
    zeros = random_bytes(*by_group) if form.zeros else None
    factors = torch.rand(*rows, 1) + 0.5 if form.factors else None
    return Grouped(form.code, inputs, form.group, codes, scales, zeros, factors)


def as_multiplied(weight, dtype):
    """For the reference. In bf16 a weight is rounded once, before its factor applies."""
    if dtype == torch.float32:
        return Matrix(weight.shape, weight.codes, grouped=weight)
    values = replace(weight, factors=None).dequantise().to(dtype).float()
    return Matrix(weight.shape, values if weight.factors is None else values * weight.factors)


def matrices(ops, form, *shape):
    weight = grouped(form, *shape)
    return ops.pack_grouped(weight), as_multiplied(weight, ops.dtype)


@pytest.mark.parametrize(
    ("precision", "form", "tokens", "depth"),
    [
        ("exact", Form("int4", 96, torch.bfloat16, zeros=True, factors=True), 3, 301),
        ("bf16", Form("int8", 77, torch.float32, zeros=True), 33, 77),
        ("exact", MXFP4, 0, 64),
        ("bf16", Form("int4", 256, torch.float16), 130, 300),
    ],
)
def test_linear(request, reference, precision, form, tokens, depth):
    ops = request.getfixturevalue(precision)
    x = strided(tokens, depth, dtype=ops.dtype)
    packed, plain = matrices(ops, form, 71, depth)
    assert_close(ops.linear(x, packed, torch.float32), reference.linear(x.float(), plain))


@pytest.mark.parametrize("group", [768, 1536], ids=["by group", "by row"])
def test_a_small_product_is_split_between_its_scales(bf16, reference, group):
    x = strided(3, 1536, dtype=bf16.dtype)
    packed, plain = matrices(bf16, AWQ._replace(group=group, factors=True), 40, 1536)
    assert depth_splits(bf16.target, 3, packed, bf16.dtype) == 2
    assert_close(bf16.linear(x, packed, torch.float32), reference.linear(x.float(), plain))


def test_no_split_cuts_a_group(bf16):
    packed, _ = matrices(bf16, AWQ._replace(group=512), 40, 1536)
    assert depth_splits(bf16.target, 3, packed, bf16.dtype) == 1


@pytest.mark.parametrize("scale_type", [fp8.DTYPE, E8M0])
def test_every_fp4_code_is_exact_under_every_scale(bf16, scale_type):
    """But for NaN, and for powers of two that would take a weight out of bf16's normal range."""
    scales = torch.arange(2, 240) if scale_type == E8M0 else torch.arange(127)
    scales = scales.byte().view(scale_type)[:, None]
    codes = join_nibbles(torch.arange(16).byte()).expand(len(scales), -1)
    weight = Grouped("fp4", 16, 16, codes, scales)
    actual = bf16.linear(torch.eye(16).bfloat16(), bf16.pack_grouped(weight))
    assert torch.equal(actual.T.float(), weight.dequantise())


def test_heads_are_merged_without_fp8(bf16, reference):
    x = strided(5, 3, 136, dtype=bf16.dtype)
    packed, plain = matrices(bf16, Form("int8", 32, torch.bfloat16), 3, 128, 136)
    merged = bf16.merge_heads(x, packed, for_fp8=True)
    assert_close(merged, reference.merge_heads(x.float(), plain))


def test_gate_and_up_have_their_own_factors(bf16, reference):
    x = strided(5, 168, dtype=bf16.dtype)
    packed, plain = zip(*(matrices(bf16, NVFP4, 72, 168) for _ in range(2)), strict=True)
    assert_close(bf16.swiglu(x, *packed), reference.swiglu(x.float(), *plain))


def test_gate_and_up_may_be_in_different_formats(bf16, reference):
    x = strided(5, 168, dtype=bf16.dtype)
    gate = fp8.quantise(torch.randn(72, 168) / 16)
    up, plain_up = matrices(bf16, AWQ, 72, 168)
    expected = reference.swiglu(x.float(), reference.pack(*gate), plain_up)
    assert_close(bf16.swiglu(x, bf16.pack(*gate), up), expected)


def test_experts(exact, reference):
    x = strided(40, 136)
    weights, chosen = torch.rand(40, 3).topk(2)
    form = AWQ._replace(group=32, factors=True)
    shapes = (41, 136), (41, 136), (136, 41)
    packed, plain = zip(*(matrices(exact, form, 3, *shape) for shape in shapes), strict=True)
    routing = x, chosen.int(), weights
    assert_close(exact.experts(*routing, *packed), reference.experts(*routing, *plain))


def test_packing_keeps_the_size_and_the_rows_of_an_embedding(exact):
    weight = grouped(NVFP4, 9, 40)
    table = exact.pack_grouped(weight)
    on_meta = exact.pack_grouped(weight.map(lambda part: part.to("meta")))
    assert on_meta.data.is_meta
    assert on_meta.nbytes == table.nbytes == weight.nbytes
    tokens = torch.tensor([8, 0, 8]).int()
    assert torch.equal(exact.embed(table, tokens), weight.dequantise()[tokens])
    assert exact.embed(on_meta, tokens.to("meta")).shape == (3, 40)


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_products_run_the_same_binaries_in_any_batch(deterministic):
    recorder = replace(RecordingTarget.for_arch(90), deterministic=deterministic)
    ops = TritonOps(torch.bfloat16, "meta", recorder)
    with torch.device("meta"):
        matrix = ops.pack_grouped(grouped(AWQ, 2048, 2048))
        stack = ops.pack_grouped(grouped(NVFP4, 4, 256, 256))

    def launches(tokens):
        recorder.launches.clear()
        x = ops.empty((tokens, 2048), torch.bfloat16)
        ops.linear(x, matrix)
        ops.swiglu(x, matrix, matrix)
        routing = ops.empty((tokens, 2), torch.int32), ops.empty((tokens, 2), torch.float32)
        ops.experts(x[:, :256], *routing, stack, stack, stack)
        return [each.constants for each in recorder.launches]

    assert (launches(1) == launches(40) == launches(3000)) == deterministic
