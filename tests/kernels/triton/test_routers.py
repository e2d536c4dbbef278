import pytest
import torch

from tests.kernels.triton.operands import assert_close, strided


def logits_with_ties(tokens, experts):
    logits = strided(tokens, experts)
    logits[::2] = logits[::2].round()
    logits[:1] = 0
    return logits


def assert_same_routing(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize(("tokens", "experts", "count"), [(0, 8, 2), (6, 40, 8), (4, 3, 3)])
def test_softmax_router(exact, reference, tokens, experts, count):
    logits = logits_with_ties(tokens, experts)
    assert_same_routing(exact.route_softmax(logits, count), reference.route_softmax(logits, count))


@pytest.mark.parametrize("bias_spread", [0.0, 0.2])
@pytest.mark.parametrize(
    ("tokens", "experts", "groups", "kept", "count", "normalise"),
    [
        (0, 8, 2, 1, 2, True),
        (6, 256, 8, 4, 8, True),
        (6, 30, 6, 3, 5, False),
        (3, 384, 1, 1, 8, True),
    ],
)
def test_grouped_router(
    exact, reference, tokens, experts, groups, kept, count, normalise, bias_spread
):
    """Biased scores are negative, so masking a group with 0 would choose its experts."""
    given = logits_with_ties(tokens, experts), bias_spread * torch.randn(experts) - 2
    rule = {
        "groups": groups,
        "kept_groups": kept,
        "count": count,
        "normalise": normalise,
        "scale": 2.5,
    }
    assert_same_routing(
        exact.route_grouped(*given, **rule), reference.route_grouped(*given, **rule)
    )
