import pytest
import torch

from baton_kernels import fp8
from baton_kernels.cpu import CpuOps
from tests.kernels.cpu.operands import FORMATS, activations, assert_matches, ints, rounds, weight

each_format = pytest.mark.parametrize("stored", FORMATS, ids=str)


def packed(ops, reference, stored, *shape):
    source = weight(ops, stored, *shape)
    return ops.pack(*source), reference.pack(*source)


def random_routes(tokens, experts, count):
    return torch.rand(tokens, experts).argsort()[:, :count].int(), torch.rand(tokens, count)


@each_format
@pytest.mark.parametrize(("out", "width"), [(1, 1), (8, 24), (67, 129), (131, 576), (70, 2305)])
def test_linear(ops, reference, stored, out, width):
    ours, theirs = packed(ops, reference, stored, out, width)
    for tokens in (0, 1, 2, 3, 4, 5, 6, 7, 20):
        x = activations(ops, tokens, width)
        assert_matches(ops.linear(x, ours), reference.linear(x, theirs))


def test_linear_rounds_activations_only_as_far_as_bf16(ops, reference):
    ours, theirs = packed(ops, reference, torch.bfloat16, 40, 72)
    x = torch.randn(5, 72)
    seen = x.bfloat16().float() if rounds(ops) else x
    assert_matches(ops.linear(x, ours), reference.linear(seen, theirs))
    assert torch.equal(ops.linear(x, ours, torch.float64), ops.linear(x, ours).double())


@pytest.mark.parametrize("tokens", [1, 254])
def test_every_fp8_weight_is_read_exactly(ops, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes % 128 != 127]  # all but NaN
    values = torch.stack([codes.roll(shift) for shift in range(254)]).view(fp8.DTYPE)
    matrix = ops.pack(values, torch.ones(254, 2))
    columns = torch.cat([ops.linear(x, matrix) for x in torch.eye(254).split(tokens)])
    assert torch.equal(columns.T, values.float())


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_linear_per_head(ops, reference, stored, tokens):
    ours, theirs = packed(ops, reference, stored, 3, 40, 136)
    x = activations(ops, 3, tokens, 136).transpose(0, 1)
    assert_matches(ops.linear_per_head(x, ours), reference.linear_per_head(x, theirs))


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_swiglu(ops, reference, stored, tokens):
    ours, theirs = zip(*(packed(ops, reference, stored, 75, 40) for _ in range(2)), strict=True)
    for gain in (1, 256):  # the second saturates the sigmoid
        x = activations(ops, tokens, 40) * gain
        assert_matches(ops.swiglu(x, *ours), reference.swiglu(x, *theirs))


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_experts(ops, reference, stored, tokens):
    shapes = [(6, 24, 136), (6, 24, 136), (6, 136, 24)]
    ours, theirs = zip(*(packed(ops, reference, stored, *shape) for shape in shapes), strict=True)
    x, (chosen, weights) = activations(ops, tokens, 136), random_routes(tokens, 6, 3)
    chosen[chosen == 2] = -1
    chosen[5:6] = -1
    weights[chosen == -1] = torch.nan
    for dtype in (None, torch.float64):
        assert_matches(
            ops.experts(x, chosen, weights, *ours, dtype),
            reference.experts(x, chosen, weights, *theirs, dtype),
            rounded=rounds(ops),
        )


def test_experts_in_several_chunks(reference):
    ops = CpuOps(torch.float32, threads=2)
    shapes = [(8, 2, 4096), (8, 2, 4096), (8, 4096, 2)]
    ours, theirs = zip(*(packed(ops, reference, torch.float32, *s) for s in shapes), strict=True)
    x, routes = torch.randn(600, 4096), random_routes(600, 8, 8)
    assert_matches(ops.experts(x, *routes, *ours), reference.experts(x, *routes, *theirs))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_embed_returns_what_was_packed(ops, stored):
    source = torch.randn(9, 49155).to(stored).T  # not contiguous, and no whole number of panels
    tokens = ints([0, 49154, 17, 17, 4096])
    expected = source[tokens] if stored == torch.bfloat16 else source[tokens].to(ops.dtype)
    table = ops.pack(source)
    assert table.shape == (49155, 9)
    assert torch.equal(ops.embed(table, tokens), expected.float())
    assert ops.embed(table, ints([])).shape == (0, 9)


@each_format
def test_pack_copies_and_meta_has_the_same_size(ops, stored):
    source = weight(ops, stored, 64, 256)
    matrix, x = ops.pack(*source), torch.randn(2, 256)
    before = ops.linear(x, matrix)
    for tensor in source:
        tensor.zero_()
    assert torch.equal(ops.linear(x, matrix), before)

    meta = ops.pack(*(tensor.to("meta") for tensor in source))
    assert meta.data.is_meta
    assert (meta.shape, meta.nbytes) == (matrix.shape, matrix.nbytes)
    assert matrix.nbytes <= sum(tensor.nbytes for tensor in source)


@each_format
def test_a_row_ignores_its_batch_its_threads_and_the_other_outputs(ops, stored):
    gate, up = (weight(ops, stored, 90, 1100) for _ in range(2))
    x = torch.randn(200, 1100)
    whole = ops.swiglu(x, ops.pack(*gate), ops.pack(*up))

    other = CpuOps(ops.dtype, threads=3, isa=ops.isa)
    for outputs in (slice(None), slice(21, 58)):
        matrices = [other.pack(*(tensor[outputs] for tensor in source)) for source in (gate, up)]
        for count in (1, 2, 3, 4, 5, 6, 7, 16):
            rows = slice(11 * count, 12 * count)
            assert torch.equal(other.swiglu(x[rows], *matrices), whole[rows, outputs])


@each_format
def test_experts_ignore_the_batch_and_their_division_among_ranks(ops, stored):
    sources = [weight(ops, stored, *shape) for shape in [(4, 40, 72), (4, 40, 72), (4, 72, 40)]]
    matrices = [ops.pack(*source) for source in sources]
    x, (chosen, weights) = torch.randn(30, 72), random_routes(30, 4, 3)
    whole = ops.experts(x, chosen, weights, *matrices)
    assert torch.equal(ops.experts(x[7:8], chosen[7:8], weights[7:8], *matrices), whole[7:8])

    total = torch.zeros(30, 72, dtype=torch.float64)
    for rank in range(2):
        own = [ops.pack(*(t[2 * rank : 2 * rank + 2] for t in source)) for source in sources]
        local = (chosen % 2).where(chosen // 2 == rank, -1)
        total += ops.experts(x, local, weights, *own, torch.float64)
    assert torch.equal(total.float(), whole)
