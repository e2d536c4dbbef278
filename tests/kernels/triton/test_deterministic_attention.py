"""With `Target.deterministic`, attention and index scores have the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from baton_kernels import TokenMap, fp8
from baton_kernels.gpu import indexer, softmax
from tests.kernels.triton.operands import Ragged, assert_close

# The tokens of a batch, as (sequence, position). Each ends with the one that is compared.
WATCHED = (1, 170)
BATCHES = [
    [WATCHED],
    [(0, 8), (0, 8), (2, 290), (1, 169), WATCHED],  # with padding and others
    [(1, position) for position in range(154, 171)],  # a chunk, which passes a slice
]


pytestmark = pytest.mark.usefixtures("_dot_that_treats_rows_alike")


@pytest.fixture
def ragged(exact, monkeypatch):
    monkeypatch.setattr(softmax, "PARTIAL_BYTES", 1)
    return Ragged([[8], [170], [290]], 16)


def deterministic(ops, on=True):
    ops.target = replace(ops.target, deterministic=on)
    return ops


def in_each_batch(ragged, run, *own_rows, batches=BATCHES):
    """`run` gets random rows that end with `own_rows`, and the tokens. Its last row is kept."""
    results = []
    for batch in batches:
        sequences, positions = torch.tensor(batch).int().T.contiguous()
        table = ragged.tokens.page_table[:, : int(positions.max()) // 16 + 1]
        tokens = TokenMap(positions, sequences, table, len(set(sequences.tolist())))
        others = [torch.randn(len(batch) - 1, *row.shape).to(row.dtype) for row in own_rows]
        rows = [torch.cat([rest, own[None]]) for rest, own in zip(others, own_rows, strict=True)]
        results.append(run(*rows, tokens)[-1])
    return results


def are_equal(results):
    return all(torch.equal(result, results[0]) for result in results)


def test_latent_attention_with_or_without_a_selection(exact, reference, ragged):
    caches = [ragged.cache(1, 16, torch.float32) for _ in range(2)]
    queries = torch.randn(2, 1, 16)

    def results(ops, selects=False):
        def run(latent, rope, tokens):
            everything = torch.arange(300).int()
            selected = everything.where(everything <= tokens.positions[:, None], -1)
            selected = selected if selects else None
            return ops.latent_attention(latent, rope, *caches, tokens, selected, 0.2)

        return in_each_batch(ragged, run, *queries, batches=BATCHES[1:] if selects else BATCHES[:2])

    fixed = results(deterministic(exact)) + results(exact, selects=True)
    assert are_equal(fixed)
    assert_close(fixed[0], results(reference)[0])
    assert not are_equal(results(deterministic(exact, on=False)))


@pytest.mark.parametrize("window", [None, 100])
def test_grouped_query_attention(exact, reference, ragged, window):
    caches = [ragged.cache(1, 16, torch.float32) for _ in range(2)]
    query = torch.randn(2, 16)

    def results(ops, batches=BATCHES[:2]):
        def run(queries, tokens):
            return ops.attention(queries, *caches, tokens, 0.3, window)

        return in_each_batch(ragged, run, query, batches=batches)

    fixed = results(deterministic(exact), BATCHES if window else BATCHES[:2])
    assert are_equal(fixed)
    assert_close(fixed[0], results(reference)[0])
    assert not are_equal(results(deterministic(exact, on=False)))


def test_index_scores(bf16, ragged, monkeypatch):
    """Scores are compared, since a selection would hide most differences between them."""
    keys, scores, tiles = ragged.cache(1, 32, fp8.DTYPE), [], set()
    monkeypatch.setattr(indexer, "top_k", lambda _, rows, *rest: scores.append(rows[:, :171]))
    runs_of = indexer.runs_of
    monkeypatch.setattr(indexer, "runs_of", lambda *given: tiles.add(given[2]) or runs_of(*given))

    def run(queries, weights, tokens):
        deterministic(bf16).select_keys(queries, weights, keys, tokens, 20)
        return scores[-1]

    assert are_equal(in_each_batch(ragged, run, torch.randn(3, 32).bfloat16(), torch.randn(3)))
    assert len(tiles) == 1  # a GPU would sum the heads of two tile shapes in different orders
