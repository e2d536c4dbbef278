"""What every back end says of itself, and its memory."""

from collections.abc import Callable

import torch
from torch import Tensor


class BaseOps:
    name = "PyTorch reference"
    batch_invariant = False  # whether a token's result ignores its batch and the thread count
    replays = False  # whether `record` saves any time
    sums_exactly = False  # whether float64 sums of `experts` are the same however they are split

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.activation_dtype = torch.float32

    def record(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Call a function of fixed tensors. Returns its result, and a way to call it again.

        The tensors' values may change in between, but must not steer the function's Python. A
        later call may overwrite the result.
        """
        return function(), function

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a tensor that is kept for good, and read at every step."""
        return torch.empty(shape, dtype=dtype, device=self.device)
