import pytest
import torch

from baton_kernels import Norm, Paged, Rotation, fp8
from tests.kernels.cpu.operands import FORMATS, activations, assert_matches, ints


def normalised(ops, x, norm):
    """x [tokens, width], as `write_cache` stores it."""
    out = torch.empty(x.shape)
    ops.write_cache(Paged(out[:, None, None]), torch.arange(len(x)).int(), x[:, None], norm=norm)
    return out


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (3, 5), (2, 24), (70, 1027)])
def test_norms(exact_ops, reference, tokens, width):
    x, (gain, bias) = activations(exact_ops, tokens, width) + 2, torch.randn(2, width)
    assert_matches(exact_ops.rms_norm(x, gain, 1e-2), reference.rms_norm(x, gain, 1e-2))
    layer_norm = Norm(gain, bias, 1e-2)
    assert_matches(normalised(exact_ops, x, layer_norm), normalised(reference, x, layer_norm))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tokens", "rotated"), [(0, 8), (5, 6), (300, 64)])
def test_rotate_changes_only_its_own_values(exact_ops, reference, interleaved, tokens, rotated):
    ours = torch.randn(tokens, 4, 80)
    theirs = ours.clone()
    table = torch.randn(50, rotated)
    positions = torch.randint(50, (2 * tokens,), dtype=torch.int32)[::2]
    exact_ops.rotate_(ours[:, 1:, 9:], positions, table, interleaved=interleaved)
    reference.rotate_(theirs[:, 1:, 9:], positions, table, interleaved=interleaved)
    assert torch.equal(ours, theirs)


def assert_stores_alike(ops, reference, dtype, x):
    tokens, heads, width = x.shape
    slots = torch.randperm(3 * (tokens + 1))[:tokens].int()
    caches = []
    for back_end in (ops, reference):
        values = torch.ones(tokens + 1, heads, 3, width).to(dtype)
        scales = torch.ones(tokens + 1, heads, 3, fp8.blocks(width))
        back_end.write_cache(Paged(values, scales if dtype == fp8.DTYPE else None), slots, x)
        caches.append((values.view(torch.uint8), scales))
    torch.testing.assert_close(*caches, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (4, 5), (9, 128), (80, 300)])
def test_store_is_bit_exact(exact_ops, reference, dtype, tokens, width):
    x = activations(exact_ops, tokens, 2, width)
    x *= torch.logspace(-9, 9, tokens)[:, None, None] * torch.rand(width) ** 4
    assert_stores_alike(exact_ops, reference, dtype, x)


def test_store_rounds_fp8_ties_and_scales_like_the_reference(exact_ops, reference):
    levels = torch.arange(127, dtype=torch.uint8).view(fp8.DTYPE).float()
    ties = torch.cat([(levels[:-1] + levels[1:]) / 2, levels[[0, -1]]])
    rows = torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties * 0), ties * 0])
    assert_stores_alike(exact_ops, reference, fp8.DTYPE, torch.cat([rows, -rows])[:, None])


def test_store_rounds_bf16_ties_to_even_and_keeps_nan(exact_ops):
    bits = ints([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF])
    x = bits.view(torch.float32)[None, None]
    cache = Paged(torch.zeros(1, 1, 1, 6, dtype=torch.bfloat16))
    exact_ops.write_cache(cache, ints([0]), x)
    torch.testing.assert_close(cache.values[0], x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("norm", [None, "rms", "layer"])
@pytest.mark.parametrize("interleaved", [None, False, True])
def test_write_cache_is_the_three_ops_in_turn(exact_ops, norm, interleaved):
    x, slots, (gain, bias) = activations(exact_ops, 3, 2, 24), ints([5, 0, 2]), torch.randn(2, 24)
    rotation = Rotation(ints([1, 7, 3]), torch.randn(8, 16), interleaved)
    options = {
        "norm": norm and Norm(gain, bias if norm == "layer" else None, 0.1),
        "rotation": None if interleaved is None else rotation,
    }
    fused, in_turn = map(Paged, torch.zeros(2, 3, 2, 2, 24))
    exact_ops.write_cache(fused, slots, x, **options)
    if norm == "rms":
        x = exact_ops.rms_norm(x.flatten(0, 1), gain, 0.1).view(x.shape)
    elif norm == "layer":
        x = normalised(exact_ops, x.flatten(0, 1), options["norm"]).view(x.shape)
    if interleaved is not None:
        exact_ops.rotate_(x, rotation.positions, rotation.table, interleaved=interleaved)
    exact_ops.write_cache(in_turn, slots, x)
    assert torch.equal(fused.values, in_turn.values)
