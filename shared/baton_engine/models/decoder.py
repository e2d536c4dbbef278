"""The pre-norm residual stack that every architecture fills with its own attention and MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.config import DecoderConfig
from baton_engine.models.layers import Linear, RMSNorm
from baton_engine.weights.loader import Loader

Sublayer = Callable[[Tensor, Batch], Tensor]  # [own tokens, hidden] → the same
# (embeddings of the next tokens, the states before them, batch) → states one token further on
DraftLayer = Callable[[Tensor, Tensor, Batch], Tensor]


class Attention(Protocol):
    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...

    def remember(self, x: Tensor, batch: Batch) -> object:
        """Only the first part of a call: cache what later tokens need of these."""


@dataclass(frozen=True)
class Options:
    """The settings that change how a model is built."""

    positions: int  # how many to prepare rotations for
    fp8_cache: bool = False
    draft_layer: bool = False


class Block:
    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        attention: Attention,
        mlp: Sublayer,
        residual_scale: float = 1,
    ) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.attention, self.attention_norm = (
            attention,
            RMSNorm(load / "input_layernorm", width, eps),
        )
        self.mlp, self.mlp_norm = mlp, RMSNorm(load / "post_attention_layernorm", width, eps)
        self.ops, self.residual_scale = load.ops, residual_scale

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.ops.add(x, self.attention(self.attention_norm(x), batch), self.residual_scale)
        return self.ops.add(x, self.mlp(self.mlp_norm(x), batch), self.residual_scale)

    def remember(self, x: Tensor, batch: Batch) -> None:
        self.attention.remember(self.attention_norm(x), batch)


class Decoder:
    """Takes and returns a row for every token of the batch. In between, a rank has its share."""

    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        blocks: list[Block],
        *,
        draft_layer: DraftLayer | None = None,
        embedding_scale: float = 1,
        logit_scale: float = 1,
    ) -> None:
        self.ops, self.blocks, self.draft_layer = load.ops, blocks, draft_layer
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        vocab, hidden, replica = config.vocab_size, config.hidden_size, load.topology.replica
        self.norm = RMSNorm(load / "model.norm", hidden, config.rms_norm_eps)
        embeddings, head = "model.embed_tokens", "lm_head"
        if config.tie_word_embeddings:
            embeddings, head = load.tied(embeddings, head)
        self.head = Linear(load, head, hidden, vocab, replica)
        if embeddings == head and replica.size == 1:
            self.embeddings = self.head.weight
        else:
            self.embeddings = load.pack(load.weight(embeddings, (vocab, hidden)))

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """[T] → the normalised final states [T, hidden]."""
        x = self._embed(batch.context.deal(tokens))
        for block in self.blocks:
            x = block(x, batch)
        return batch.collect(self.norm(x))

    def cache_tokens(self, tokens: Tensor, batch: Batch) -> Tensor:
        """A call whose last block computes only what its cache needs. Returns that block's input.

        The result is this rank's share.
        """
        *blocks, last = self.blocks
        x = self._embed(batch.context.deal(tokens))
        for block in blocks:
            x = block(x, batch)
        last.remember(x, batch)
        return x

    def states_at(self, rows: Tensor, few: Batch, x: Tensor, batch: Batch) -> Tensor:
        """Finish `cache_tokens` for those rows alone; `few` is the batch of their tokens."""
        if not any(few.routed):
            return x[:0]
        x = few.context.deal(batch.collect(x)[rows])
        return few.collect(self.norm(self.blocks[-1](x, few)))

    def draft(self, next_tokens: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """From each state and the token after it, a state that predicts the token after that."""
        assert self.draft_layer
        deal = batch.context.deal
        return batch.collect(self.draft_layer(self._embed(deal(next_tokens)), deal(states), batch))

    def logits(self, states: Tensor) -> Tensor:
        return self._scaled(self.head(states, torch.float32), self.logit_scale)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._scaled(self.ops.embed(self.embeddings, tokens), self.embedding_scale)

    def _scaled(self, x: Tensor, scale: float) -> Tensor:
        return x if scale == 1 else self.ops.scale(x, scale)
