import psutil
import pytest
import torch

from baton_kernels import Paged, TokenMap, fp8
from baton_kernels.cpu import CpuOps
from tests.kernels.cpu.operands import FORMATS, Sequences, activations, some_tokens

LENGTHS = [30, 1200, 5]
QUERIES = [range(30), [23, 24, 500, 1023, 1024, 1199], [4]]

each_format = pytest.mark.parametrize("stored", FORMATS, ids=str)


def small_integers(*shape):
    """Scores made from these are exact in every precision, and often tie."""
    return torch.randint(-2, 3, shape).float()


@each_format
@pytest.mark.parametrize(
    ("heads", "width", "page_size", "count"),
    [(1, 3, 1, 24), (2, 32, 7, 1), (13, 136, 64, 24), (3, 8, 16, 1100), (3, 8, 16, 2048)],
)
def test_select_keys_breaks_ties_as_the_reference(
    ops, reference, stored, heads, width, page_size, count
):
    sequences = Sequences(LENGTHS, page_size)
    keys = sequences.cache(small_integers(sum(LENGTHS), 1, width), stored)
    for positions in (QUERIES, []):
        tokens = sequences.tokens(positions)
        size = len(tokens.positions)
        arguments = small_integers(size, heads, width), small_integers(size, heads), keys, tokens
        torch.testing.assert_close(
            ops.select_keys(*arguments, count), reference.select_keys(*arguments, count)
        )


@each_format
def test_select_keys_takes_the_highest_scores(ops, stored):
    sequences = Sequences([1500], 16)
    vectors = fp8.dequantise(*fp8.quantise(torch.randn(1500, 1, 128)))  # exact in every format
    queries, weights = activations(ops, 1, 64, 128), torch.randn(1, 64)
    keys, tokens = sequences.cache(vectors, stored), sequences.tokens([[1499]])
    chosen = ops.select_keys(queries, weights, keys, tokens, 200)[0]

    scores = weights[0].double() @ (queries[0].double() @ vectors[:, 0].double().T).relu()
    assert chosen.diff().min() > 0
    assert scores[chosen].min() >= scores.topk(200).values[-1] - 1e-6 * scores.abs().max()


@each_format
def test_select_keys_ignores_chunks_pages_and_threads(ops, stored):
    # Keys this alike are ranked by rounding error, so any change in the order of a sum shows.
    vectors = torch.randn(1, 1, 32) + 1e-7 * torch.randn(1100, 1, 32)
    queries, weights = torch.randn(20, 9, 32), torch.randn(20, 9)

    def select(ops, page_size, rows):
        sequences = Sequences([1100], page_size)
        tokens = some_tokens(sequences.tokens([range(1015, 1035)]), rows)
        keys = sequences.cache(vectors, stored)
        return ops.select_keys(queries[rows], weights[rows], keys, tokens, 100)

    whole = select(ops, 16, slice(None))
    other = CpuOps(ops.dtype, threads=3, isa=ops.isa)
    for rows in (slice(0, 1), slice(19, 20), slice(5, 12)):
        assert torch.equal(select(other, 5, rows), whole[rows])


def test_select_keys_stays_in_range_with_nan(exact_ops):
    sequences = Sequences([200], 16)
    queries, weights = torch.randn(3, 2, 8), torch.randn(3, 2)
    queries[0], weights[1], weights[2] = torch.nan, torch.nan, torch.inf
    keys, tokens = sequences.random_cache(1, 8, torch.float32), sequences.tokens([[97, 98, 99]])
    chosen = exact_ops.select_keys(queries, weights, keys, tokens, 10)
    assert chosen.min() >= 0
    assert (chosen <= tokens.positions[:, None]).all()
    assert chosen.diff().min() > 0


def test_select_keys_holds_few_scores_at_once():
    length, size = 163840, 400  # all the scores would take 262 MB
    ops = CpuOps(torch.float32, threads=2)
    keys = Paged(torch.arange(float(length)).view(1, 1, length, 1))
    zeros = torch.zeros(size, dtype=torch.int32)
    tokens = TokenMap(torch.arange(length - size, length).int(), zeros, zeros[:1, None])
    before = psutil.Process().memory_info().rss
    chosen = ops.select_keys(torch.ones(size, 1, 1), torch.ones(size, 1), keys, tokens, 1)
    assert psutil.Process().memory_info().rss - before < 50e6  # working memory is kept, so it shows
    assert torch.equal(chosen[:, 0], tokens.positions)
