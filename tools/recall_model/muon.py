"""Muon in float32.

torch.optim.Muon orthogonalises in bfloat16, which on a CPU without bfloat16 arithmetic costs
more than this model's forward and backward passes together.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.02
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon:
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for matrix, momentum in self._momenta.items():
            if matrix.grad is None:
                continue
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
            gain = max(1, matrix.size(0) / matrix.size(1)) ** 0.5
            matrix.mul_(1 - learning_rate * _WEIGHT_DECAY).sub_(update, alpha=learning_rate * gain)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Drive every singular value toward one."""
    if matrix.size(0) > matrix.size(1):
        return _orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
