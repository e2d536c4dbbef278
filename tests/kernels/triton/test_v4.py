"""DeepSeek-V4's ops: compression, attention over entries, hyper-connections and routing."""

from dataclasses import replace

import pytest
import torch

from baton_kernels import fp8, unquantised
from tests.kernels import v4_operands as v4
from tests.kernels.triton.operands import assert_close, strided, through_fp8

POSITIONS = [[0], [126, 127], [259]]


@pytest.mark.parametrize(
    ("positions", "window", "ratio", "topk"),
    [([[259]], 70, 0, 0), (POSITIONS, 5, 4, 9), (POSITIONS, 37, 128, 0)],
)
def test_compressed_attention(exact, reference, positions, window, ratio, topk):
    formats = v4.entry_formats(torch.float32)
    arguments = v4.attention_arguments(positions, 3, 26, formats, window, ratio, topk)
    queries = strided(sum(map(len, positions)), 3, 26)
    expected = reference.compressed_attention(queries, *arguments)
    assert_close(exact.compressed_attention(queries, *arguments), expected)


@pytest.mark.parametrize("stored", [torch.bfloat16, fp8.DTYPE], ids=str)
def test_compressed_attention_in_bf16(bf16, reference, stored):
    arguments = v4.attention_arguments([[2], [90]], 2, 144, v4.entry_formats(stored), 9, 4, 5)
    *arguments, _ = arguments
    queries = torch.randn(2, 2, 144).bfloat16()
    expected = reference.compressed_attention(queries.float(), *arguments, 144**-0.5)
    # The queries, the weights, the result, and its rotation.
    assert_close(bf16.compressed_attention(queries, *arguments, 144**-0.5), expected, roundings=4)


@pytest.mark.usefixtures("_dot_that_treats_rows_alike")
def test_deterministic_attention_has_the_same_bits_in_any_batch(exact):
    exact.target = replace(exact.target, deterministic=True)
    formats = v4.entry_formats(torch.float32)
    arguments = v4.attention_arguments([[3], [200]], 1, 16, formats, 40, 4)
    queries = torch.randn(2, 1, 16)
    alone = exact.compressed_attention(queries[1:].clone(), *v4.only_token(arguments, 1))
    assert torch.equal(alone, exact.compressed_attention(queries, *arguments)[1:])


@pytest.mark.parametrize(("ratio", "groups"), [(4, 2), (128, 1)])
def test_compression(exact, reference, ratio, groups):
    parts = [(21, torch.float32), (8, torch.float32)]
    positions = [[2, 3], [126, 127], [259]]
    assert_close(*v4.compressed_by([exact, reference], positions, ratio, groups, parts))


def test_compression_into_fp8(bf16, reference):
    parts = [(136, fp8.DTYPE), (8, torch.bfloat16)]
    ours, expected = v4.compressed_by([bf16, reference], POSITIONS, 4, 2, parts)
    assert (ours == expected).float().mean() > 0.99  # the others lay on a rounding's edge
    torch.testing.assert_close(ours, expected, rtol=1 / 8, atol=1e-4)


def test_the_indexer_sees_only_complete_groups(exact, reference):
    sequences, tokens = v4.entry_sequences([[2], [26, 27, 34, 35], [150]], 4, 3)
    keys = sequences.random_cache(1, 16, torch.float32)
    arguments = torch.randn(6, 32, 16), torch.randn(6, 32), keys, tokens, 7
    assert torch.equal(exact.select_keys(*arguments), reference.select_keys(*arguments))


@pytest.mark.parametrize(
    ("n", "is_head", "updates"), [(4, False, True), (3, False, False), (2, True, True)]
)
def test_hyper_connections(exact, reference, n, is_head, updates):
    rest = v4.hyper_weights(n, 140, is_head=is_head), torch.randn(140), 0.01
    rows = torch.randn(2, 1, 140).expand(-1, n, -1), None, None
    if updates:
        rows = strided(2, n, 140), strided(2, 140), torch.rand(2, n + n * n)
    results = exact.mix_norm(*rows, *rest), reference.mix_norm(*rows, *rest)
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected)


def test_a_hyper_connection_quantises_its_result(bf16, reference):
    rest = v4.hyper_weights(2, 128), torch.randn(128), 0.01
    rows = torch.randn(2, 2, 128).bfloat16(), torch.randn(2, 128).bfloat16(), torch.rand(2, 6)
    streams, mixing, x = bf16.mix_norm(*rows, *rest, for_fp8=True)
    assert_close(streams, reference.mix_norm(rows[0].float(), *rows[1:], *rest)[0])
    _, expected_mixing, expected = reference.mix_norm(streams.float(), None, None, *rest)
    assert_close(mixing, expected_mixing)
    assert_close(unquantised(x), expected)
    assert torch.equal(fp8.dequantise(x.values, x.scales).bfloat16(), through_fp8(unquantised(x)))


def test_routers(exact, reference):
    logits = strided(4, 24).mul_(12)
    logits[::2] = logits[::2].round()
    by_score = logits, torch.randn(24).round(), 6, 1.5
    by_token = logits, torch.randint(24, (9, 6)).int(), torch.randint(9, (8,)).int()[::2], 1.5
    for op, arguments in {"route_softplus": by_score, "route_hashed": by_token}.items():
        ours, expected = (getattr(ops, op)(*arguments) for ops in (exact, reference))
        assert torch.equal(ours[0], expected[0])
        torch.testing.assert_close(ours[1], expected[1], rtol=2e-5, atol=0)


def test_a_limit_bounds_both_factors_and_an_expert_may_be_chosen_twice(exact, reference):
    x = 3 * torch.randn(3, 40)
    stacks = [torch.randn(shape) / 6 for shape in ((2, 24, 40), (2, 24, 40), (2, 40, 24))]
    routes = torch.tensor([[0, 0, 1]] * 3).int(), torch.rand(3, 3)

    def results(ops, limit):
        gate, up, _ = (ops.pack(stack[0]) for stack in stacks)
        routed = ops.experts(x, *routes, *map(ops.pack, stacks), limit=limit)
        return torch.cat([ops.swiglu(x, gate, up, limit), routed], dim=1)

    assert_close(results(exact, 1), results(reference, 1))
    assert not torch.allclose(results(reference, 1), results(reference, 100))
