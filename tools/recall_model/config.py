"""The model's shape, under the names that V3.2's config.json uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Yarn:
    type: str = "yarn"
    factor: int = 40
    original_max_position_embeddings: int = 4096
    beta_fast: int = 32
    beta_slow: int = 1
    mscale: float = 1.0
    mscale_all_dim: float = 1.0


@dataclass(frozen=True)
class Config:
    """Heads, experts and widths all divide among eight ranks."""

    vocab_size: int = 1072
    hidden_size: int = 96
    num_hidden_layers: int = 2
    rms_norm_eps: float = 1e-6

    num_attention_heads: int = 8
    q_lora_rank: int = 64
    kv_lora_rank: int = 64
    qk_nope_head_dim: int = 16
    qk_rope_head_dim: int = 16
    v_head_dim: int = 32
    rope_theta: int = 10000
    rope_scaling: Yarn = Yarn()

    index_n_heads: int = 16
    index_head_dim: int = 32
    index_topk: int = 32

    first_k_dense_replace: int = 1
    intermediate_size: int = 128
    moe_intermediate_size: int = 32
    n_routed_experts: int = 16
    n_shared_experts: int = 1
    num_experts_per_tok: int = 4
    n_group: int = 4
    topk_group: int = 2
    routed_scaling_factor: float = 2.5


CONFIG = Config()
DRAFT_STEPS = 3
