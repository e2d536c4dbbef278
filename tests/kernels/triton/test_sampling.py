from dataclasses import replace

import pytest
import torch

from baton_kernels import SamplingRows
from tests.kernels.triton.operands import assert_close, strided

# temperature, top-k, top-p, min-p
RULES = [
    (0.0, 5, 0.5, 0.5), (1.0, 0, 1.0, 0.0), (3.0, 7, 1.0, 0.0), (2.0, 0, 0.43, 0.0),
    (5.0, 0, 1.0, 0.7), (4.0, 30, 0.61, 0.2), (1.0, 1, 1.0, 0.0), (1.0, 0, 0.0, 0.0),
    (1.0, 0, 1.0, 1.0), (1e-30, 0, 0.9, 0.0), (1.0, 10**6, 1.0, 0.0),
]  # fmt: skip


def rows_of(rules):
    temperature, top_k, top_p, min_p = torch.tensor(rules).view(-1, 4).T
    keys = torch.randint(-(2**63), 2**63 - 1, (len(rules),))
    return SamplingRows(temperature, top_k.int(), top_p, min_p, keys)


@pytest.mark.parametrize("kind", ["distinct", "ties", "masked"])
def test_every_rule_draws_the_references_token(exact, reference, kind):
    logits, rows = strided(len(RULES), 301), rows_of(RULES)
    if kind == "ties":
        logits.round_().clamp_(max=1)
    if kind == "masked":
        logits[torch.rand(logits.shape) < 0.93] = -torch.inf
    torch.testing.assert_close(exact.sample(logits, rows), reference.sample(logits, rows))


@pytest.mark.parametrize("rule", [(1.0, 3, 1.0, 0.0), (1.0, 0, 0.5, 0.0), (1.0, 4, 0.65, 0.0)])
def test_a_cutoff_that_falls_among_equal_tokens(exact, reference, rule):
    """Token 5 and the first two of five equals survive. Keys are picked so that each token wins."""
    logits = torch.tensor([0.0, -9, 0, 0, 0, 0.5, -9, 0]).expand(200, -1)
    rows = rows_of([rule] * 200)
    unfiltered = reference.sample(logits, rows_with(rows, top_k=0, top_p=1)).tolist()
    keys = rows.noise_keys[[unfiltered.index(token) for token in (0, 2, 3, 5)]]
    rows = rows_with(rows_of([rule] * 4), noise_keys=keys)
    drawn = exact.sample(logits[:4], rows)
    assert drawn.tolist() == reference.sample(logits[:4], rows).tolist()
    assert set(drawn.tolist()) == {0, 2, 5}


def rows_with(rows, **changes):
    return replace(rows, **{name: 0 * getattr(rows, name) + new for name, new in changes.items()})


def test_a_real_vocabulary(exact, reference):
    rules = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (1.5, 3000, 0.9, 0.0)]
    logits, rows = strided(3, 49155).mul_(2), rows_of(rules)
    logits[0, [30000, -1]] = 20
    assert exact.sample(logits, rows).tolist() == reference.sample(logits, rows).tolist()


def test_no_rows(exact):
    assert exact.sample(torch.empty(0, 301), rows_of([])).shape == (0,)


@pytest.mark.parametrize(("rows", "count"), [(0, 2), (3, 0), (3, 20), (2, 400)])
def test_logprobs(exact, reference, rows, count):
    logits, tokens = strided(rows, 301).mul_(2).round_(), torch.randint(301, (rows,)).int()
    actual, expected = (each.logprobs(logits, tokens, count) for each in (exact, reference))
    torch.testing.assert_close(actual[1], expected[1])
    assert_close(actual[0], expected[0])
    assert_close(actual[2], expected[2])


def test_a_row_draws_the_same_token_alone_and_in_a_batch(exact):
    logits, rows = torch.randn(3, 301), rows_of(RULES[3:6])
    last = SamplingRows(*(getattr(rows, name)[2:] for name in rows.__slots__))
    assert exact.sample(logits[2:], last) == exact.sample(logits, rows)[2]
