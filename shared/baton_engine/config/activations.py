"""An upper bound on the memory that a step allocates on a GPU. The rehearsal checks it."""

import torch

from baton_core.layout import Layout
from baton_engine.models.config import DecoderConfig
from baton_engine.models.experts.layer import SLICE_TOKENS

_RESIDUAL_ROWS = 8  # of the residual's size, that a token holds throughout a layer
_GATHERED_ROWS = 3  # that each token of a context-parallel replica takes on every rank at the end
_LOGIT_COPIES = 4  # gathered, transposed, scored and ranked
_SCORED_ROWS = 256  # of a prompt's log-probabilities
_SCRATCH_BYTES = 384 * 2**20  # the indexer's scores, and attention's split results


def step_bytes(
    model: DecoderConfig, layout: Layout, dtype: torch.dtype, tokens: int, logit_rows: int
) -> int:
    """For a step of that many tokens and rows of logits in every replica, however it is routed."""
    own_tokens = -(-tokens // layout.cp_size)
    held = own_tokens * _RESIDUAL_ROWS * model.state_size
    gathered = tokens * model.state_size if layout.cp_size > 1 else 0
    logits = (logit_rows + _SCORED_ROWS) * model.vocab_size * torch.float32.itemsize
    phases = (
        dtype.itemsize * own_tokens * model.attention_values(layout.head_shards) + _SCRATCH_BYTES,
        dtype.itemsize * own_tokens * _mlp_values(model, layout),
        dtype.itemsize * _expert_values(model, layout, tokens),
        dtype.itemsize * _GATHERED_ROWS * gathered,
        _LOGIT_COPIES * logits,
    )
    return dtype.itemsize * (held + gathered) + logits + max(phases)


def _mlp_values(model: DecoderConfig, layout: Layout) -> int:
    """For each token. Split ranks may gather the inner values, and transpose them."""
    return (2 if layout.head_shards == 1 else 3) * model.intermediate_size


def _expert_values(model: DecoderConfig, layout: Layout, tokens: int) -> int:
    """For one slice, if every choice of all its tokens falls on one rank."""
    experts = model.expert_shape
    arrived = min(tokens * layout.dp_size, SLICE_TOKENS)
    pairs = arrived * experts.per_token
    return arrived * 2 * model.hidden_size + pairs * (model.hidden_size + 2 * experts.width)
