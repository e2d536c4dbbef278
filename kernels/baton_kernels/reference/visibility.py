"""Which entries of the KV cache each token sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton_kernels.operands import TokenMap

_QUERY_BLOCK = 64  # bounds the score matrices, so that memory grows linearly with a prompt


def query_blocks(
    tokens: TokenMap, window: int | None = None
) -> Iterator[tuple[Tensor, Tensor, range, Tensor]]:
    """Rows [t] of one sequence, its pages, a span of S entries, and who sees which [t, S]."""
    for sequence in tokens.sequences.unique().tolist():
        for rows in torch.where(tokens.sequences == sequence)[0].split(_QUERY_BLOCK):
            ends = (tokens.positions[rows] + 1) // tokens.tokens_per_entry
            start = 0 if window is None else max(int(ends.min()) - window, 0)
            stop = int(ends.max())
            distances = ends[:, None] - 1 - torch.arange(start, stop, device=rows.device)
            visible = distances >= 0
            if window is not None:
                visible &= distances < window
            yield rows, tokens.page_table[sequence], range(start, stop), visible


def selection_mask(selected: Tensor, length: int) -> Tensor:
    """[t, length], from rows as `select_keys` returns them."""
    mask = selected.new_zeros(len(selected), length + 1, dtype=torch.bool)
    mask.scatter_(1, selected.long() % (length + 1), True)  # −1 lands in the spare last column
    return mask[:, :length]
