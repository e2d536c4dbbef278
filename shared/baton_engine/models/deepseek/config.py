"""The config.json of DeepSeek-V3 and V3.2."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from baton_engine.models.config import DecoderConfig, ExpertShape, Unlisted


@dataclass(frozen=True)
class IndexerShape:
    heads: int
    width: int
    topk: int
    is_interleaved: bool  # its RoPE


class V3Config(DecoderConfig):
    default_positions: ClassVar[int] = 4096

    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: Literal[True] = True

    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    n_group: PositiveInt
    topk_group: PositiveInt
    norm_topk_prob: bool = True
    routed_scaling_factor: float
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    num_nextn_predict_layers: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, remainder = divmod(self.n_routed_experts, self.n_group)
        if remainder or size < 2:
            raise ValueError("n_group must divide n_routed_experts into groups of two or more")
        if self.topk_group > self.n_group or self.num_experts_per_tok > self.topk_group * size:
            raise ValueError("topk_group must be at most n_group, and hold num_experts_per_tok")
        return self

    @property
    def latent_norm_eps(self) -> float:
        """As in DeepSeek's own code, `rms_norm_eps` does not reach the two low-rank norms."""
        return 1e-6

    def indexer_of(self, layer: int) -> IndexerShape | None:
        return None

    @property
    def draft_layers(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            self.n_group,
            self.topk_group,
        )

    def attention_values(self, head_shards: int) -> int:
        compressed = 3 * (self.q_lora_rank + self.kv_lora_rank + self.qk_rope_head_dim)
        query = self.qk_nope_head_dim + self.qk_rope_head_dim
        absorbed = 2 * self.kv_lora_rank
        expanded = 2 * (self.qk_nope_head_dim + self.v_head_dim)
        each_head = query + max(absorbed, expanded) + 2 * self.v_head_dim
        gathered = 3 * self.num_attention_heads * self.v_head_dim if head_shards > 1 else 0
        return compressed + self.num_attention_heads // head_shards * each_head + gathered

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace


class SparseConfig(V3Config):
    """With DeepSeek Sparse Attention."""

    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    indexer_rope_interleave: bool
    mlp_layer_types: Unlisted[list[Literal["dense", "sparse"]] | None] = None

    def indexer_of(self, layer: int) -> IndexerShape | None:
        return IndexerShape(
            self.index_n_heads, self.index_head_dim, self.index_topk, self.indexer_rope_interleave
        )

    @property
    def sparse_topk(self) -> int:
        return self.index_topk

    def attention_values(self, head_shards: int) -> int:
        indexer = self.index_n_heads * self.index_head_dim + 2 * self.index_topk
        return super().attention_values(head_shards) + indexer

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "sparse"
        return super().has_experts(layer)


class V32Config(SparseConfig):
    default_positions: ClassVar[int] = 163_840

    indexer_rope_interleave: Literal[False] = False  # unlike the attention beside it
    # With these, SGLang lets a layer reuse the selection of the one before.
    index_topk_freq: Unlisted[Literal[1] | None] = None
    index_topk_pattern: Unlisted[None] = None
    indexer_types: Unlisted[list[Literal["full"]] | None] = None
