import pytest
import torch

from baton_engine.models.experts.tokens import RoutedTokens
from baton_kernels import ExpertShard, Matrix, Quantised, fp8, unquantised
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.experts import sort_pairs
from baton_kernels.gpu.products import depth_splits
from baton_kernels.gpu.variants import RecordingTarget
from tests.kernels.triton.operands import assert_close, strided, through_fp8

TOKEN_FIELDS = (256, torch.bfloat16), (8, torch.int32), (8, torch.float32)
either_weight = pytest.mark.parametrize("quantised", [False, True], ids=["plain", "fp8"])


def matrices(ops, quantised, *shape):
    """Packed, and as the reference takes it. Scales differ by row, and are no powers of two."""
    values = torch.randn(shape) / shape[-1] ** 0.5
    if not quantised:
        return ops.pack(values), Matrix(shape, values.to(ops.dtype))
    values, scales = fp8.quantise(values)
    scales *= 0.5 + torch.rand_like(scales)
    return ops.pack(values, scales), Matrix(shape, values, scales)


def as_multiplied(x, quantised):
    return (through_fp8(x) if quantised and x.dtype == torch.bfloat16 else x).float()


def assert_product(actual, expected, fp8_cores, roundings=1):
    if fp8_cores and actual.is_cuda:  # Hopper sums each 128 products in about 14 bits
        actual, roundings = actual.bfloat16(), roundings + 1
    assert_close(actual, expected, roundings)


@either_weight
@pytest.mark.parametrize(
    ("tokens", "outputs", "depth"), [(0, 8, 128), (1, 70, 24), (17, 130, 300), (130, 72, 256)]
)
def test_linear(ops, reference, tokens, outputs, depth, quantised):
    x = strided(tokens, depth, dtype=ops.dtype)
    packed, plain = matrices(ops, quantised, outputs, depth)
    expected = reference.linear(as_multiplied(x, quantised), plain)
    for dtype in None, torch.float32:
        actual = ops.linear(x, packed, dtype)
        assert actual.dtype == (dtype or ops.dtype)
        assert_product(actual, expected, quantised and ops.dtype == torch.bfloat16)


def test_a_small_product_is_split_along_its_depth(ops, reference):
    x, (packed, plain) = strided(3, 1536, dtype=ops.dtype), matrices(ops, True, 40, 1536)
    assert depth_splits(ops.target, 3, packed, ops.dtype) > 1
    expected = reference.linear(as_multiplied(x, True), plain)
    assert_product(ops.linear(x, packed), expected, ops.dtype == torch.bfloat16)


def test_tiles_cover_more_than_one_band_of_rows(exact, reference):
    x, (packed, plain) = strided(330, 16), matrices(exact, True, 70, 16)
    assert_close(exact.linear(x, packed), reference.linear(x, plain))


def test_packing_keeps_the_size_on_meta_and_makes_rows_dense(bf16):
    values, scales = fp8.quantise(torch.randn(3, 40, 200))
    assert (
        bf16.pack(values.to("meta"), scales.to("meta")).nbytes == bf16.pack(values, scales).nbytes
    )
    assert bf16.pack(torch.randn(3, 8, 16).mT).data.is_contiguous()


@either_weight
@pytest.mark.parametrize("tokens", [0, 19])
def test_linear_per_head(ops, reference, tokens, quantised):
    x = strided(tokens, 3, 136, dtype=ops.dtype)
    packed, plain = matrices(ops, quantised, 3, 40, 136)
    assert_close(ops.linear_per_head(x, packed), reference.linear_per_head(x.float(), plain))


@either_weight
@pytest.mark.parametrize("tokens", [0, 5, 129])
def test_swiglu(ops, reference, tokens, quantised):
    x = strided(tokens, 160, dtype=ops.dtype)
    packed, plain = zip(*(matrices(ops, quantised, 72, 160) for _ in range(2)), strict=True)
    expected = reference.swiglu(as_multiplied(x, quantised), *plain)
    assert_product(ops.swiglu(x, *packed), expected, quantised and ops.dtype == torch.bfloat16)


def routed(ops, quantised, tokens, experts, hidden, width):
    """Expert 1 gets nothing, expert 0 gets most tokens, and the first token goes nowhere."""
    chosen = (torch.rand(tokens, experts) + (torch.arange(experts) == 0)).topk(3).indices.int()
    chosen[(chosen == 1) | (torch.rand(chosen.shape) < 0.1)] = -1
    chosen[:1] = -1
    weights = torch.rand(tokens, 3).masked_fill(chosen < 0, torch.nan)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    stacks = zip(*(matrices(ops, quantised, experts, *shape) for shape in shapes), strict=True)
    return strided(tokens, hidden, dtype=ops.dtype), chosen, weights, *stacks


@either_weight
@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (2, 7), (80, 5)])
def test_experts_in_float32(exact, reference, tokens, experts, quantised):
    x, chosen, weights, packed, plain = routed(exact, quantised, tokens, experts, 40, 24)
    actual = exact.experts(x, chosen, weights, *packed, torch.float64)
    assert actual.dtype == torch.float64
    assert_close(actual, reference.experts(x, chosen, weights, *plain))


@either_weight
@pytest.mark.parametrize(("tokens", "experts", "width"), [(3, 7, 128), (40, 5, 40), (180, 4, 40)])
def test_experts_in_bf16(bf16, reference, tokens, experts, width, quantised):
    """Rounding to FP8 is a step function, so each expert's input is taken from `swiglu`."""
    x, chosen, weights, packed, plain = routed(bf16, quantised, tokens, experts, 136, width)
    expected, magnitude = torch.zeros(2, *x.shape)
    for expert in range(experts):
        gate, up, down = (
            Matrix(m.shape[1:], m.data[expert], m.scales[expert] if quantised else None)
            for m in plain
        )
        rows, slots = torch.where(chosen == expert)
        inner = bf16.swiglu(x[rows], gate, up)
        terms = reference.linear(as_multiplied(inner, quantised), down) * weights[rows, slots, None]
        expected.index_add_(0, rows, terms)
        magnitude.index_add_(0, rows, terms.abs())
    # Each term is rounded to bf16, and so is their sum.
    error = (bf16.experts(x, chosen, weights, *packed) - expected).abs()
    excess = error - 2**-8 * (magnitude + expected.abs())
    assert excess.max() <= expected.std() * (2**-8 if quantised and x.is_cuda else 2e-5)


@pytest.mark.parametrize("knows_pairs", [False, True])
def test_a_shard_of_the_experts_takes_fp8_rows_as_they_come_off_the_wire(bf16, knows_pairs):
    """Few rows and whole blocks, so the first product quantises its own result."""
    x, chosen, weights, packed, _ = routed(bf16, True, 9, 4, 128, 256)
    expected = bf16.experts(x, chosen, weights, *packed)
    is_foreign = chosen < 0
    slots = (chosen + 8).where(~is_foreign, torch.randint_like(chosen, 2) * 12)
    tokens = RoutedTokens(bf16.input_for(x, packed[0]), slots, weights)
    arrived = tokens.unpack(tokens.packed())
    shard = ExpertShard(8, 16, int((~is_foreign).sum()) if knows_pairs else None)
    actual = bf16.experts(arrived.x, arrived.slots, arrived.weights, *packed, None, shard)
    assert arrived.x.values.dtype == fp8.DTYPE
    assert torch.equal(actual, expected)


def test_tiles_and_buffers_follow_the_ranks_own_pairs():
    recorder = RecordingTarget.for_arch(90)
    ops = TritonOps(torch.bfloat16, "meta", recorder)
    stack = ops.pack(ops.empty((32, 256, 256), fp8.DTYPE), ops.empty((32, 256, 2), torch.float32))
    tokens = [ops.empty((1024, width), dtype) for width, dtype in TOKEN_FIELDS]

    def rows_in_a_tile(shard):
        ops.experts(*tokens, stack, stack, stack, None, shard)
        return [each for each in recorder.launches if "ROWS" in each.constants][-2].constants[
            "ROWS"
        ]

    assert rows_in_a_tile(None) == 128
    assert rows_in_a_tile(ExpertShard(0, 256)) == 64
    assert rows_in_a_tile(ExpertShard(0, 256, pairs=100)) == 16


@pytest.mark.parametrize("tokens", [0, 19])
def test_merged_heads_come_quantised_for_an_fp8_matrix(bf16, tokens):
    x, (packed, _) = strided(tokens, 3, 136, dtype=bf16.dtype), matrices(bf16, True, 3, 128, 136)
    merged = bf16.merge_heads(x, packed, for_fp8=True)
    assert isinstance(merged, Quantised)
    assert torch.equal(unquantised(merged), through_fp8(bf16.merge_heads(x, packed)).float())


def test_sums_of_rows_skip_absent_places_and_add_the_addend(ops, reference):
    rows, addend = torch.randn(2, 12, 1100).to(ops.dtype)
    places = torch.randint(-1, 11, (3, 12)).int().T
    rows[11] = torch.nan  # where −1 would wrap to
    expected = reference.sum_rows(rows.float(), places, torch.float32, addend.float())
    assert_close(ops.sum_rows(rows, places, ops.dtype, addend), expected)
    by_rank = rows[:10].view(2, 5, -1).transpose(0, 1)
    assert_close(ops.sum_rows(by_rank, None, ops.dtype), by_rank.float().sum(1))


def test_sorting_pairs_across_chunks(exact):
    chosen = torch.randint(-1, 6, (2500, 3)).int()[:, :2]
    tokens, places, counts = sort_pairs(exact.target, chosen, range(2, 5), 5000)
    assert counts.tolist() == [int((chosen == expert).sum()) for expert in range(2, 5)]
    order = torch.cat([torch.where(chosen.flatten() == expert)[0] for expert in range(2, 5)])
    assert torch.equal(tokens[: len(order)], order // 2)
    assert torch.equal(places.flatten()[order], torch.arange(len(order)))
    assert int((places == -1).sum()) == 5000 - len(order)
