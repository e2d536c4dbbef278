import itertools

import pytest
import torch

from baton_kernels import SamplingRows
from tests.kernels.cpu.operands import ints

# temperature, top-k, top-p, min-p. No top-p is a simple fraction, which tied logits could reach.
SETTINGS = list(
    itertools.product([0, 0.3, 1, 50], [0, 1, 7, 5000], [1e-6, 0.3137, 0.9137, 1], [0, 0.1, 1])
)


def sampling_rows(settings):
    temperature, top_k, top_p, min_p = torch.tensor(settings).reshape(-1, 4).T
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    return SamplingRows(temperature, top_k.int(), top_p, min_p, keys)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocabulary", [1, 13, 1031])
def test_sample_draws_the_same_tokens_as_the_reference(exact_ops, reference, vocabulary, tied):
    rows = sampling_rows(SETTINGS * 3)
    logits = 2 * torch.randn(3 * len(SETTINGS), vocabulary)
    logits[:, 1:][torch.rand_like(logits[:, 1:]) < 0.2] = -torch.inf
    logits = logits.round() if tied else logits
    torch.testing.assert_close(exact_ops.sample(logits, rows), reference.sample(logits, rows))


def test_sample_from_a_real_vocabulary(exact_ops, reference):
    rows = sampling_rows([(0, 0, 1, 0), (1, 0, 1, 0), (1, 0, 0.5, 0), (2, 900, 0.9, 0.01)] * 2)
    logits = torch.randn(8, 49155)
    logits[0, -1] = 9
    torch.testing.assert_close(exact_ops.sample(logits, rows), reference.sample(logits, rows))
    assert exact_ops.sample(logits[:0], sampling_rows([])).shape == (0,)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("share", [0.3, 1])
def test_logits_that_are_not_numbers_give_tokens_in_range(exact_ops, poison, share):
    logits = torch.randn(len(SETTINGS), 37)
    logits[torch.rand_like(logits) < share] = poison
    tokens = exact_ops.sample(logits, sampling_rows(SETTINGS))
    _, best, _ = exact_ops.logprobs(logits, tokens, 5)
    assert set(tokens.tolist()) | set(best.flatten().tolist()) <= set(range(37))


@pytest.mark.parametrize(
    ("rows", "vocabulary", "count"), [(0, 9, 2), (4, 9, 20), (4, 70, 0), (3, 49155, 20)]
)
def test_logprobs(exact_ops, reference, rows, vocabulary, count):
    logits = (4 * torch.randn(rows, vocabulary)).round() + 100
    logits[:, 3] = -torch.inf
    tokens = ints([3, 0, vocabulary - 1, 5][:rows])
    own, best, others = reference.logprobs(logits.double(), tokens, count)
    torch.testing.assert_close(
        exact_ops.logprobs(logits, tokens, count), (own.float(), best, others.float())
    )
