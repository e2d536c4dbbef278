import pytest
import torch

from baton_kernels import CacheWrite, Norm, Paged, Rotation, fp8
from tests.kernels.triton.operands import assert_close, strided


def rotation(tokens, width, interleaved):
    angles = 7 * torch.rand(50, width // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return Rotation(torch.randint(50, (tokens,)).int(), table, interleaved)


def empty_cache(heads, page_size, width, dtype):
    shape = 6, heads, page_size
    scales = torch.zeros(*shape, fp8.blocks(width)) if dtype == fp8.DTYPE else None
    return Paged(torch.zeros(*shape, width).to(dtype), scales)


@pytest.mark.parametrize("shape", [(0, 64), (70, 40), (3, 7168)])
def test_rms_norm(ops, reference, shape):
    x = strided(*shape, dtype=ops.dtype).add_(0.5)
    weight = torch.randn(shape[1])
    assert_close(ops.rms_norm(x, weight, 0.1), reference.rms_norm(x.float(), weight, 0.1))


@pytest.mark.parametrize("shape", [(0, 64), (21, 300), (3, 7168)])
def test_the_fused_norm_gives_the_bits_of_separate_launches(bf16, shape):
    x, update = (strided(*shape, dtype=bf16.dtype) for _ in range(2))
    weight = torch.randn(shape[1])
    total, normed = bf16.add_norm(x, update, 0.5, weight, 0.1, for_fp8=True)
    assert torch.equal(total, (x.float() + 0.5 * update.float()).bfloat16())
    assert torch.equal(normed.original, bf16.rms_norm(total, weight, 0.1))
    values, scales = fp8.quantise(normed.original)
    assert torch.equal(normed.values.float(), values.float())
    assert torch.equal(normed.scales, scales)


def test_several_caches_are_written_in_one_launch_as_in_several(bf16):
    slots, parts = torch.randperm(30)[:9].int(), strided(9, 2, 200, dtype=bf16.dtype)
    kinds = [
        (parts[..., :136], fp8.DTYPE, Norm(torch.randn(136), None, 0.1), None),
        (parts[..., 136:160], bf16.dtype, None, rotation(9, 24, True)),
        (parts[..., 160:], fp8.DTYPE, Norm(*torch.randn(2, 40), 0.1), rotation(9, 8, False)),
    ]
    writes = [
        CacheWrite(empty_cache(2, 5, x.shape[2], dtype), x, *rest) for x, dtype, *rest in kinds
    ]
    bf16.write_caches(slots, writes)
    for write in writes:
        alone = empty_cache(2, 5, write.x.shape[2], write.cache.values.dtype)
        bf16.write_cache(alone, slots, write.x, norm=write.norm, rotation=write.rotation)
        stored, expected = (
            fp8.dequantise(each.values, each.scales) for each in (write.cache, alone)
        )
        assert expected.any()
        assert torch.equal(stored, expected)


def test_layer_norm_of_a_width_that_is_padded(ops):
    x = strided(30, 1, 40, dtype=ops.dtype).add_(0.5)
    weight, bias = torch.randn(2, 40)
    cache = empty_cache(1, 5, 40, ops.dtype)
    expected = torch.nn.functional.layer_norm(x.float(), [40], weight, bias, 0.1)
    ops.write_cache(cache, torch.arange(30).int(), x, norm=Norm(weight, bias, 0.1))
    assert_close(cache.values.view(x.shape), expected)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("tokens", "width", "rotary"), [(0, 8, 8), (9, 20, 12), (23, 128, 64)])
def test_rope_turns_only_the_leading_values(ops, reference, tokens, width, rotary, interleaved):
    x, turn = strided(tokens, 3, width, dtype=ops.dtype), rotation(tokens, rotary, interleaved)
    expected = x.float().clone()
    reference.rotate_(expected, turn.positions, turn.table, interleaved=interleaved)
    ops.rotate_(x, turn.positions, turn.table, interleaved=interleaved)
    assert_close(x, expected)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(("heads", "page_size", "width"), [(1, 64, 512), (3, 5, 24), (2, 3, 300)])
def test_store_is_bit_exact_and_touches_no_other_slot(
    ops, reference, heads, page_size, width, quantised
):
    dtype = fp8.DTYPE if quantised else ops.dtype
    actual, expected = (empty_cache(heads, page_size, width, dtype) for _ in range(2))
    x, slots = strided(11, heads, width, dtype=ops.dtype), torch.randperm(6 * page_size)[:11].int()
    ops.write_cache(actual, slots[:0], x[:0])
    ops.write_cache(actual, slots, x)
    reference.write_cache(expected, slots, x)
    assert torch.equal(actual.values.view(torch.uint8), expected.values.view(torch.uint8))
    assert not quantised or torch.equal(actual.scales, expected.scales)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("width", "kind", "interleaved"),
    [(136, "rms", None), (16, None, True), (128, "layer", False), (24, "rms", True)],
)
def test_the_fused_write_equals_its_steps(ops, reference, width, kind, interleaved, quantised):
    weight, bias = torch.randn(2, width)
    steps = {
        "norm": kind and Norm(weight, bias if kind == "layer" else None, 0.01),
        "rotation": None if interleaved is None else rotation(11, width // 2, interleaved),
    }
    x, slots = strided(11, 2, width, dtype=ops.dtype), torch.randperm(30)[:11].int()
    actual = empty_cache(2, 5, width, fp8.DTYPE if quantised else ops.dtype)
    expected = empty_cache(2, 5, width, torch.float32)
    reference.write_cache(expected, slots, x.float().clone(), **steps)
    ops.write_cache(actual, slots, x, **steps)
    if quantised:  # half a step of e4m3, normal or subnormal
        stored, floor = fp8.dequantise(actual.values, actual.scales), actual.scales.max() / 2**10
        torch.testing.assert_close(stored, expected.values, rtol=2**-4, atol=float(floor))
    else:
        assert_close(actual.values, expected.values)
