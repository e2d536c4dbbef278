"""DeepSeek-V4's ops: compression, attention over entries, hyper-connections and routing."""

import pytest
import torch

from baton_kernels import fp8
from baton_kernels.cpu import CpuOps
from tests.kernels import v4_operands as v4
from tests.kernels.cpu.operands import FORMATS, activations, assert_matches, ints, rounds, weight

# A first token, a chunk across a group of 128 with a gap, a decode step, and a whole prompt.
POSITIONS = [[0], [*range(120, 135), 255, 256, 299], [128], range(41)]
COUNT = sum(map(len, POSITIONS))


@pytest.mark.parametrize("stored", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("window", "ratio", "topk"), [(128, 0, 0), (5, 4, 0), (37, 4, 9), (150, 128, 0)]
)
def test_compressed_attention_in_any_batch(ops, reference, stored, window, ratio, topk):
    arguments = v4.attention_arguments(
        POSITIONS, 3, 142, v4.entry_formats(stored), window, ratio, topk
    )
    queries = activations(ops, COUNT, 3, 142)
    together = ops.compressed_attention(queries, *arguments)
    expected = reference.compressed_attention(queries, *arguments)
    assert_matches(together, expected, rounded=rounds(ops))
    for row in (0, 9, 17, COUNT - 1):
        alone = ops.compressed_attention(queries[row, None], *v4.only_token(arguments, row))
        assert torch.equal(alone[0], together[row])


@pytest.mark.parametrize(("ratio", "groups"), [(4, 2), (128, 1)])
def test_compression(exact_ops, reference, ratio, groups):
    parts = [(21, torch.float32), (8, torch.float32)]
    assert_matches(*v4.compressed_by([exact_ops, reference], POSITIONS, ratio, groups, parts))


def test_compression_into_fp8(exact_ops, reference):
    parts = [(136, fp8.DTYPE), (8, torch.bfloat16)]
    ours, expected = v4.compressed_by([exact_ops, reference], POSITIONS, 4, 2, parts)
    assert (ours == expected).float().mean() > 0.99  # the others lay on a rounding's edge
    torch.testing.assert_close(ours, expected, rtol=1 / 8, atol=1e-4)


def test_the_indexer_sees_only_complete_groups(exact_ops, reference):
    sequences, tokens = v4.entry_sequences(POSITIONS, 4, 3)
    keys = sequences.random_cache(1, 16, torch.float32)
    arguments = torch.randn(COUNT, 32, 16), torch.randn(COUNT, 32), keys, tokens, 7
    selected = exact_ops.select_keys(*arguments)
    assert torch.equal(selected, reference.select_keys(*arguments))
    assert torch.equal((selected >= 0).sum(1), ((tokens.positions + 1) // 4).clamp(max=7).long())


@pytest.mark.parametrize(("n", "is_head"), [(4, False), (3, False), (4, True)])
def test_hyper_connections_in_any_batch(exact_ops, reference, n, is_head):
    rest = v4.hyper_weights(n, 70, is_head=is_head), torch.randn(70), 0.01
    first = torch.randn(19, 1, 70).expand(-1, n, -1), None, None
    later = torch.randn(19, n, 70), activations(exact_ops, 19, 70), torch.rand(19, n + n * n)
    for rows in (first, later):
        together = exact_ops.mix_norm(*rows, *rest)
        alone = exact_ops.mix_norm(*(None if each is None else each[-1:] for each in rows), *rest)
        for ours, own, expected in zip(
            together, alone, reference.mix_norm(*rows, *rest), strict=True
        ):
            assert_matches(ours, expected)
            assert torch.equal(own, ours[-1:])


def test_routers(reference):
    ops = CpuOps(torch.float32, threads=2)
    logits = 12 * torch.randn(40, 24)
    logits[::2] = logits[::2].round()
    by_score = logits, torch.randn(24).round(), 6, 1.5
    torch.testing.assert_close(ops.route_softplus(*by_score), reference.route_softplus(*by_score))
    by_token = logits, torch.randint(24, (9, 6)).int(), torch.randint(9, (80,)).int()[::2], 1.5
    torch.testing.assert_close(ops.route_hashed(*by_token), reference.route_hashed(*by_token))
    with pytest.raises(ValueError, match="tokens holds 9"):
        ops.route_hashed(logits[:1], by_token[1], ints([9]), 1.5)


def test_a_limit_bounds_both_factors_and_an_expert_may_be_chosen_twice(exact_ops, reference):
    x = 3 * torch.randn(5, 40)
    shapes = (2, 24, 40), (2, 24, 40), (2, 40, 24)
    stacks = [weight(exact_ops, torch.float32, *shape)[0] for shape in shapes]
    routes = ints([[0, 0, 1]] * 5), torch.rand(5, 3)

    def results(ops, limit):
        gate, up, _ = (ops.pack(stack[0]) for stack in stacks)
        routed = ops.experts(x, *routes, *map(ops.pack, stacks), limit=limit)
        return torch.cat([ops.swiglu(x, gate, up, limit), routed], dim=1)

    assert_matches(results(exact_ops, 1), results(reference, 1))
    assert not torch.allclose(results(exact_ops, 1), results(exact_ops, 100))
