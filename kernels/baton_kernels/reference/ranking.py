"""The one order in which every op ranks scores."""

from torch import Tensor


def top(scores: Tensor, count: int) -> Tensor:
    """Indices of the highest scores, best first. Unlike `topk`, a stable sort settles ties."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
