import pytest
import torch

from baton_kernels.cpu import CpuOps

V32 = {"groups": 8, "kept_groups": 4, "count": 8, "normalise": True, "scale": 2.5}


@pytest.fixture
def ops():
    """The routers are the same code for every instruction set."""
    return CpuOps(torch.float32, threads=2)


def random_logits(tokens, experts, tied):
    return torch.randint(3, (tokens, experts)).float() if tied else torch.randn(tokens, experts)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("tokens", "experts", "count"), [(0, 4, 2), (3, 5, 5), (100, 32, 8)])
def test_route_softmax(ops, reference, tied, tokens, experts, count):
    logits = random_logits(tokens, experts, tied) * 50
    torch.testing.assert_close(
        ops.route_softmax(logits, count), reference.route_softmax(logits, count)
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "changes"),
    [
        (0, 64, {}),
        (100, 256, {}),
        (50, 16, {"groups": 4, "kept_groups": 2, "count": 4, "normalise": False}),
        (50, 10, {"groups": 1, "kept_groups": 1, "count": 3}),
    ],
)
def test_route_grouped(ops, reference, tied, tokens, experts, changes):
    logits = random_logits(tokens, experts, tied)
    # Mostly negative biased scores, which masking the other groups with 0 would lose to.
    bias = torch.full((experts,), -0.9) + (0 if tied else 0.1 * torch.randn(experts))
    torch.testing.assert_close(
        ops.route_grouped(logits, bias, **V32 | changes),
        reference.route_grouped(logits, bias, **V32 | changes),
    )


def test_routers_choose_distinct_real_experts_from_nan(ops):
    logits = torch.randn(2, 64)
    logits[0], logits[1, ::3] = torch.nan, torch.nan
    for chosen, _ in (
        ops.route_softmax(logits, 8),
        ops.route_grouped(logits, torch.zeros(64), **V32),
    ):
        assert all(len(set(row) & set(range(64))) == 8 for row in chosen.tolist())
