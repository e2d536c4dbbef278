"""The one description of a cache. Allocation, the hand-off and memory planning all walk it."""

from dataclasses import dataclass

import torch

from baton_kernels import fp8


@dataclass(frozen=True, slots=True)
class Buffer:
    """One vector per token and head, kept by one layer.

    Ranks split it by head as `Layout.heads_of` says, so a buffer with one head is replicated.
    """

    name: str
    heads: int
    width: int
    dtype: torch.dtype

    @property
    def parts(self) -> list[tuple[int, torch.dtype]]:
        """The width and type of its values and, for FP8, of their scales."""
        scales = [(fp8.blocks(self.width), torch.float32)] if self.dtype == fp8.DTYPE else []
        return [(self.width, self.dtype), *scales]


# Some heads of some buffers: what a rank holds, or what it sends to one peer.
Portion = dict[Buffer, range]


def bytes_per_token(portion: Portion) -> int:
    return sum(
        len(heads) * width * dtype.itemsize
        for buffer, heads in portion.items()
        for width, dtype in buffer.parts
    )
