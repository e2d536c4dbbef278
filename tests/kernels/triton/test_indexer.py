"""Small integers make every score exact in FP8, so selections must be equal, ties and all."""

import pytest
import torch

from baton_kernels import fp8
from baton_kernels.gpu import TritonOps, indexer, ranking
from baton_kernels.gpu.paging import find_runs
from baton_kernels.gpu.variants import RecordingTarget
from tests.kernels.page_tables import in_resident_table
from tests.kernels.triton.operands import Ragged, strided, through_fp8


def integers(*shape):
    """Vectors differ in size, and so in their FP8 scales."""
    return torch.randint(-2, 3, shape) * 2.0 ** torch.randint(2, (*shape[:-1], 1))


def operands(ops, ragged, heads, width, dtype):
    queries = strided(ragged.count, heads, width, dtype=ops.dtype)
    weights = strided(ragged.count, heads).copy_(integers(ragged.count, heads))
    keys = ragged.cache(1, width, dtype, draw=integers)
    return queries.copy_(integers(*queries.shape)), weights, keys, ragged.tokens


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("positions", "page_size", "heads", "width"),
    [
        ([[]], 4, 2, 16),
        ([[0], [11, 12, 13, 14], [], [30, 34, 150]], 5, 3, 16),  # on both sides of the count
        ([[600], [40]], 16, 2, 24),
        ([[298, 299, 300]], 64, 64, 128),
    ],
    ids=["empty", "ragged", "split", "real widths"],
)
def test_selection(ops, reference, positions, page_size, heads, width, quantised):
    ragged = Ragged(positions, page_size)
    given = operands(ops, ragged, heads, width, fp8.DTYPE if quantised else ops.dtype)
    assert torch.equal(ops.select_keys(*given, 13), reference.select_keys(*given, 13))


def test_equal_scores_keep_the_earliest_positions(ops):
    queries, weights, *rest = operands(ops, Ragged([[200]], 7), 2, 16, fp8.DTYPE)
    assert ops.select_keys(queries, -0.0 * weights, *rest, 9).tolist() == [list(range(9))]


def test_bf16_queries_are_rounded_to_fp8(bf16, reference):
    ragged = Ragged([[90, 91]], 8)
    queries, *rest = operands(bf16, ragged, 2, 32, fp8.DTYPE)
    queries *= 1 + 0.03 * torch.rand_like(queries)  # within half a step of e4m3
    expected = reference.select_keys(through_fp8(queries), *rest, 20)
    assert torch.equal(bf16.select_keys(queries, *rest, 20), expected)


def test_chunks_that_cut_through_sequences(bf16, reference, monkeypatch):
    monkeypatch.setattr(indexer, "SCORE_BYTES", 1)
    given = operands(bf16, Ragged([range(20, 30), range(5, 17)], 4), 2, 16, fp8.DTYPE)
    assert torch.equal(bf16.select_keys(*given, 8), reference.select_keys(*given, 8))


def test_a_resident_page_table_with_padding_that_repeats_positions(bf16, reference):
    ragged = Ragged([[30, 31], [50], [7, 8, 9, 0]], 4)
    *given, tokens = operands(bf16, ragged, 2, 16, fp8.DTYPE)
    resident = in_resident_table(tokens, 4, stale_page=0)
    expected = reference.select_keys(*given, tokens, 3)
    assert torch.equal(bf16.select_keys(*given, resident, 3), expected)


def test_wide_fp8_keys_are_refused(bf16):
    with pytest.raises(ValueError, match="128 wide at most, not 256"):
        bf16.select_keys(*operands(bf16, Ragged([[3]], 4), 2, 256, fp8.DTYPE), 2)


@pytest.mark.parametrize("count", [1, 2048, 8999])
def test_top_k_over_rows_of_several_chunks(exact, count):
    scores = torch.randn(3, 9000)
    scores[1] = scores[1].round()  # ties, with zeros of both signs
    scores[2, 100:] = -torch.inf
    out = torch.empty(3, count, dtype=torch.int32)
    ranking.top_k(exact.target, scores, out)
    expected = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    assert torch.equal(out.long(), expected)


def test_runs_end_at_every_sequence_and_tile(exact):
    sequences = torch.tensor([2] * 1030 + [0] + [1] * 600).int()
    bounds = find_runs(exact.target, sequences, sequence_count=4, longest=500)
    assert bounds.tolist() == [0, 500, 1000, 1030, 1031, 1500, 1631, 1631]


def test_the_layers_of_a_pass_find_their_runs_once():
    ops = TritonOps(torch.bfloat16, "cpu", RecordingTarget.for_arch(90))
    given = operands(ops, Ragged([[30, 31], [50]], 4), 2, 16, fp8.DTYPE)
    for _ in range(3):
        ops.select_keys(*given, 8)
    kernels = [variant.kernel for variant in ops.target.launches]
    assert (kernels.count("find_runs_kernel"), kernels.count("index_scores_kernel")) == (1, 3)
