"""The pre-norm residual stack that every architecture fills with its own attention and MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.config import DecoderConfig
from baton_engine.models.experts import ExpertOptions
from baton_engine.models.layers import Linear, Residual, RMSNorm
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, unquantised

Sublayer = Callable[[Activations, Batch], Tensor]  # [own tokens, hidden] → the same
# (embeddings of the next tokens, the states before them, batch) → states one token further on
DraftLayer = Callable[[Tensor, Tensor, Batch], Tensor]


class Attention(Protocol):
    def __call__(self, x: Activations, batch: Batch) -> Tensor: ...

    def write_kv(self, x: Activations, batch: Batch) -> object:
        """Only the first part of a call: cache what later tokens need of these."""


class Layer(Protocol):
    def __call__(self, residual: Residual, batch: Batch) -> Residual: ...

    def write_kv(self, residual: Residual, batch: Batch) -> Tensor:
        """Only cache what later tokens need of these. Returns the layer's input, summed."""


@dataclass(frozen=True)
class BuildOptions:
    """The settings that change how a model is built."""

    positions: int  # how many to prepare rotations for
    experts: ExpertOptions
    fp8_cache: bool = False
    draft_layer: bool = False


class DecoderLayer:
    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        self_attn: Attention,
        mlp: Sublayer,
        residual_scale: float = 1,
    ) -> None:
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        for_fp8 = config.has_fp8_weights
        self.prefix = load.prefix
        self.input_layernorm = RMSNorm(load / "input_layernorm", hidden, eps, for_fp8=for_fp8)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(
            load / "post_attention_layernorm", hidden, eps, for_fp8=for_fp8
        )
        self.mlp = mlp
        self.residual_scale = residual_scale

    def __call__(self, residual: Residual, batch: Batch) -> Residual:
        stream, x = self.input_layernorm.sum_and_norm(residual)
        residual = Residual(stream, self.self_attn(x, batch), self.residual_scale)
        batch.cache.on_layer_written(self.prefix)
        stream, x = self.post_attention_layernorm.sum_and_norm(residual)
        return Residual(stream, self.mlp(x, batch), self.residual_scale)

    def write_kv(self, residual: Residual, batch: Batch) -> Tensor:
        stream, x = self.input_layernorm.sum_and_norm(residual)
        self.self_attn.write_kv(x, batch)
        return stream


class Decoder:
    """Takes and returns a row for every token of the batch. In between, a rank has its shard."""

    table_names: ClassVar[tuple[str, str]] = "model.embed_tokens", "lm_head"

    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        layers: Sequence[Layer],
        *,
        norm: Callable[[Residual], Activations] | None = None,
        draft_layer: DraftLayer | None = None,
        embedding_scale: float = 1,
        logit_scale: float = 1,
    ) -> None:
        self.ops = load.ops
        self.layers = layers
        self.draft_layer = draft_layer
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale
        # By layer, if they are counted: the tokens that each of this rank's expert slots has had.
        self.expert_counts = load.inventory.expert_counts

        vocab = config.vocab_size
        hidden = config.hidden_size
        replica = load.topology.replica
        self.norm = norm or RMSNorm(load / "model.norm", hidden, config.rms_norm_eps)
        embeddings, head = self.table_names
        if config.tie_word_embeddings:
            embeddings, head = load.tied(embeddings, head)
        self.lm_head = Linear(load, head, hidden, vocab, replica)
        if embeddings == head and replica.size == 1:
            self.embed_tokens = self.lm_head.weight
        else:
            self.embed_tokens = load.pack(load.weight(embeddings, (vocab, hidden)))

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """[T] → the final states [T, ...], which `logits` and `draft` read."""
        hidden = self._first_residual(batch.shard(tokens), batch)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return batch.gather(self._states(hidden))

    def write_kv(self, tokens: Tensor, batch: Batch) -> Tensor:
        """A call whose last layer computes only what its KV cache needs.

        Returns this rank's shard of that layer's input.
        """
        *layers, last_layer = self.layers
        hidden = self._first_residual(batch.shard(tokens), batch)
        for layer in layers:
            hidden = layer(hidden, batch)
        return last_layer.write_kv(hidden, batch)

    def finish_rows(self, hidden: Tensor, batch: Batch, rows: Tensor, sampled: Batch) -> Tensor:
        """Finish `write_kv` for those rows alone; `sampled` is the batch of their tokens."""
        if not any(sampled.routed):
            return hidden[:0]
        sampled.shared.update(batch.shared_rows(rows))
        hidden = batch.gather(hidden)[rows]
        residual = self.layers[-1](Residual(sampled.shard(hidden)), sampled)
        return sampled.gather(self._states(residual))

    def draft(self, next_tokens: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """From each state and the token after it, a state that predicts the token after that."""
        assert self.draft_layer
        embeddings = self._embed(batch.shard(next_tokens))
        drafted = self.draft_layer(embeddings, batch.shard(states), batch)
        return batch.gather(drafted)

    def logits(self, states: Tensor) -> Tensor:
        return self._scaled(self.lm_head(states, torch.float32), self.logit_scale)

    def draft_logits(self, states: Tensor) -> Tensor:
        """Of the states that `draft` returns."""
        return self.logits(states)

    def _first_residual(self, tokens: Tensor, batch: Batch) -> Residual:
        return Residual(self._embed(tokens))

    def _states(self, residual: Residual) -> Tensor:
        return unquantised(self.norm(residual))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._scaled(self.ops.embed(self.embed_tokens, tokens), self.embedding_scale)

    def _scaled(self, x: Tensor, scale: float) -> Tensor:
        return x if scale == 1 else self.ops.scale(x, scale)
