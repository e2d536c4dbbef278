"""Qwen: Llama with biases on q, k and v (Qwen2), or with a norm on each head of q and k (Qwen3).

Qwen3 MoE is Qwen3 with softmax-routed experts, of which none is shared.
"""

from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator
from torch import Tensor

from baton_engine.models import llama
from baton_engine.models.config import ExpertShape
from baton_engine.models.decoder import BuildOptions, Sublayer
from baton_engine.models.experts import Experts, SoftmaxRouter
from baton_engine.models.experts.weights import stored_experts
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MergedLinear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Norm


class Qwen2Config(llama.LlamaConfig):
    default_positions: ClassVar[int] = 32_768

    num_key_value_heads: PositiveInt | None = 32


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt | None = 128


class Qwen3MoeConfig(Qwen2Config):
    num_key_value_heads: PositiveInt | None = 4
    # transformers 5 saves it under the second name.
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: Literal[True]  # a missing key means false
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must be at most num_experts")
        return self

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size)

    def has_experts(self, layer: int) -> bool:
        is_on_step = (layer + 1) % self.decoder_sparse_step == 0
        return is_on_step and layer not in (self.mlp_only_layers or ())


class BiasedQKV(llama.PlainQKV):
    """W·x + b, for each of q, k and v."""

    def __init__(self, load: Loader, config: llama.LlamaConfig) -> None:
        super().__init__(load, config)
        self.ops = load.ops
        self.biases = []
        for name, heads in config.projected_heads.items():
            bias = load.vector(f"{name}.bias", heads * config.head_width)
            rows = head_rows(load.topology.heads_of(heads), config.head_width)
            self.biases.append(bias[rows.start : rows.stop].to(load.ops.activation_dtype))

    def __call__(self, x: Activations) -> list[Tensor]:
        terms = zip(super().__call__(x), self.biases, strict=True)
        return [self.ops.add(product, bias.expand_as(product)) for product, bias in terms]


class NormedQKV:
    """q_norm(Wq·x) and k_norm(Wk·x), head by head, and Wv·x."""

    def __init__(self, load: Loader, config: llama.LlamaConfig) -> None:
        self.ops = load.ops
        self.width = config.head_width
        self.eps = config.rms_norm_eps
        q_proj, k_proj, v_proj = llama.qkv_weights(load, config)
        self.q_proj = load.pack(q_proj)  # apart, so that its heads are the rows of one matrix
        self.kv_proj = MergedLinear(load, k_proj, v_proj)
        self.q_norm = load.vector("q_norm.weight", self.width)
        self.k_norm: Norm | None = Norm(load.vector("k_norm.weight", self.width), None, self.eps)

    def __call__(self, x: Activations) -> list[Tensor]:
        q = self.ops.linear(x, self.q_proj)
        heads = self.ops.rms_norm(q.view(-1, self.width), self.q_norm, self.eps)
        return [heads.view_as(q), *self.kv_proj(x)]


def _experts_or_mlp(
    load: Loader, config: Qwen3MoeConfig, options: BuildOptions, layer: int
) -> Sublayer:
    if not config.has_experts(layer):
        return llama.dense_mlp(load, config, options, layer)
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size
    router = SoftmaxRouter(load, "gate", config)
    return Experts(load, options.experts, layer, router, partial(stored_experts, load, shape))


QWEN2 = ModelFamily("Qwen2ForCausalLM", Qwen2Config, partial(llama.build, qkv=BiasedQKV))
QWEN3 = ModelFamily("Qwen3ForCausalLM", Qwen3Config, partial(llama.build, qkv=NormedQKV))
QWEN3_MOE = ModelFamily(
    "Qwen3MoeForCausalLM",
    config=Qwen3MoeConfig,
    build=partial(llama.build, qkv=NormedQKV, mlp=_experts_or_mlp),
    unquantised=("embed_tokens", "lm_head", "mlp.gate"),
)
