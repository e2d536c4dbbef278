"""The config.json of DeepSeek-V4."""

from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from baton_core.layout import Layout
from baton_engine.models.config import DecoderConfig, ExpertShape, Unlisted, check_divides
from baton_engine.weights.schemes.block_fp8 import BlockFp8Scheme

SPARSE_RATIO = 4  # its groups overlap, and an indexer selects among its entries

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": SPARSE_RATIO,
    "heavily_compressed_attention": 128,
}


class V4Config(DecoderConfig):
    """`rope_parameters` are those of the layers that compress."""

    default_positions: ClassVar[int] = 1_048_576

    head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    q_lora_rank: PositiveInt
    o_groups: PositiveInt
    o_lora_rank: PositiveInt
    num_key_value_heads: Literal[1] = 1
    sliding_window: PositiveInt
    window_rope_theta: PositiveFloat  # of the layers that have only the window

    compress_ratios: list[Literal[0, 4, 128]]
    compress_rate_csa: Unlisted[Literal[4]] = 4
    compress_rate_hca: Unlisted[Literal[128]] = 128
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt

    hc_mult: PositiveInt
    hc_sinkhorn_iters: PositiveInt
    hc_eps: float

    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: PositiveInt
    num_hash_layers: NonNegativeInt = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: float
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    swiglu_limit: PositiveFloat

    num_nextn_predict_layers: NonNegativeInt = 0
    # With these, the tensors under `mtp.` are DSpark's, whatever the count above says.
    dspark_block_size: Unlisted[int | None] = None
    dspark_target_layer_ids: Unlisted[list[int] | None] = None

    @model_validator(mode="before")
    @classmethod
    def _read_own_spellings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """DeepSeek's, and those in which transformers saves them."""
        raw = raw | _rope_keys(raw) | {"intermediate_size": raw.get("moe_intermediate_size")}
        if layer_types := raw.get("layer_types"):
            raw["compress_ratios"] = [_RATIOS[each] for each in layer_types]
        if not (raw.get("compress_rates") or {}).items() <= _RATIOS.items():
            raise ValueError("compress_rates must be 4 and 128")
        scheme = raw.get("quantization_config")
        if isinstance(scheme, BlockFp8Scheme) and not scheme.expert_dtype:
            raw["quantization_config"] = scheme.model_copy(update={"expert_dtype": "fp4"})
        return raw

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for key in ("compress_ratios", "mlp_layer_types"):
            if (entries := getattr(self, key)) is not None and len(
                entries
            ) < self.num_hidden_layers:
                raise ValueError(f"{key} must have an entry for each of num_hidden_layers")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        if self.qk_rope_head_dim > min(self.head_dim - 1, self.index_head_dim):
            raise ValueError("qk_rope_head_dim must be below head_dim, and at most index_head_dim")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok must be at most n_routed_experts")
        return self

    def ratio_of(self, layer: int) -> int:
        """How many tokens make one of the layer's compressed entries; 0 if it has none."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

    def routes_by_token(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "hash_moe"
        return layer < self.num_hash_layers

    @cached_property
    def has_fp8_weights(self) -> bool:
        return isinstance(self.scheme, BlockFp8Scheme)

    @property
    def other_drafter(self) -> str | None:
        return "DSpark" if self.dspark_block_size or self.dspark_target_layer_ids else None

    @property
    def draft_layers(self) -> int:
        return 0 if self.other_drafter else min(self.num_nextn_predict_layers, 1)

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(
            self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )

    @property
    def state_size(self) -> int:
        return self.hc_mult * self.hidden_size

    @property
    def extra_rope_values(self) -> int:
        return 2 * self.qk_rope_head_dim

    @property
    def sparse_topk(self) -> int:
        has_indexer = SPARSE_RATIO in self.compress_ratios[: self.num_hidden_layers]
        return SPARSE_RATIO * self.index_topk if has_indexer else 0

    def attention_values(self, head_shards: int) -> int:
        projected = 3 * (self.q_lora_rank + self.head_dim)
        compressed = 8 * (self.head_dim + self.index_head_dim)  # four float32 for each of those
        indexer = self.index_n_heads * self.index_head_dim + 2 * self.index_topk
        heads = 2 * self.num_attention_heads // head_shards * self.head_dim
        return projected + compressed + indexer + heads + 3 * self.o_groups * self.o_lora_rank

    def check_layout(self, layout: Layout) -> None:
        check_divides(self.o_groups, "groups of attention heads", layout.head_shards)


def _rope_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """Only the layers that compress have scaling, and their YaRN does not change magnitudes."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    if not isinstance(given, dict):
        return {}  # which is refused for every architecture
    window = given.get("main") or {"rope_theta": raw.get("rope_theta", 10_000)}
    compressed = given.get("compress") or {
        "attention_factor": 1,
        **given,
        "rope_theta": raw.get("compress_rope_theta", 160_000),
    }
    if window.get("rope_type", "default") != "default":
        raise ValueError("the layers that do not compress must have plain RoPE")
    keys = {
        key: compressed | {"partial_rotary_factor": 1},
        "window_rope_theta": window.get("rope_theta"),
        "rope_theta": None,
    }
    if fraction := raw.get("partial_rotary_factor"):
        keys["qk_rope_head_dim"] = int(raw.get("head_dim", 0) * fraction)
    return keys
