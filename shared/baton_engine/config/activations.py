"""An upper bound on the memory that a step allocates on a GPU. The rehearsal checks it."""

import torch

from baton_core.layout import Layout
from baton_engine.models.config import DecoderConfig

_ROWS_ALIVE = 48  # of the hidden size, for each token that a rank computes


def step_bytes(
    model: DecoderConfig, layout: Layout, dtype: torch.dtype, tokens: int, requests: int
) -> int:
    """For a step of that many tokens in every replica."""
    own_tokens = -(-tokens // layout.cp_size)
    logits = 4 * requests * model.vocab_size * torch.float32.itemsize
    return own_tokens * _ROWS_ALIVE * model.hidden_size * dtype.itemsize + logits
