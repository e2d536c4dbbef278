"""The Llama family: grouped-query attention and a dense MLP."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.cache.groups import CacheGroup
from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.config import DecoderConfig, check_divides
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer, Sublayer
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MLP, MergedLinear, RowParallelLinear, head_rows
from baton_engine.weights.formats import Weight
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Norm


class LlamaConfig(DecoderConfig):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def projected_heads(self) -> dict[str, int]:
        return {
            "q_proj": self.num_attention_heads,
            "k_proj": self.kv_heads,
            "v_proj": self.kv_heads,
        }

    def window_of(self, layer: int) -> int | None:
        return None

    def attention_values(self, head_shards: int) -> int:
        """Queries, keys, values and results, and the gathered results of all the shards."""
        heads = self.num_attention_heads
        own = 3 * heads // head_shards + 2 * max(self.kv_heads // head_shards, 1)
        return (own + (3 * heads if head_shards > 1 else 0)) * self.head_width

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        if layout.head_shards % self.kv_heads:
            check_divides(self.kv_heads, "key heads", layout.head_shards)


class QKV(Protocol):
    """The projections before attention, which are what sets Llama's relatives apart."""

    k_norm: Norm | None  # for each head, applied on the way into the KV cache

    def __init__(self, load: Loader, config: LlamaConfig) -> None: ...

    def __call__(self, x: Activations) -> list[Tensor]:
        """q, k and v, each [T, this rank's heads · width]."""


class PlainQKV:
    k_norm: Norm | None = None

    def __init__(self, load: Loader, config: LlamaConfig) -> None:
        self.qkv_proj = MergedLinear(load, *qkv_weights(load, config))

    def __call__(self, x: Activations) -> list[Tensor]:
        return self.qkv_proj(x)


def qkv_weights(load: Loader, config: LlamaConfig) -> list[Weight]:
    """This rank's heads of each. With more ranks than KV heads, neighbours hold the same one."""
    width = config.head_width
    weights = []
    for name, heads in config.projected_heads.items():
        rows = head_rows(load.topology.heads_of(heads), width)
        weights.append(load.weight(name, (heads * width, config.hidden_size), rows))
    return weights


class GroupedQueryAttention:
    def __init__(
        self,
        load: Loader,
        config: LlamaConfig,
        rope: Tensor,
        scale: float,
        layer: int,
        qkv: type[QKV] = PlainQKV,
    ) -> None:
        self.ops = load.ops
        self.scale = scale
        self.rotary = Rotary(rope, interleaved=False)
        self.width = config.head_width
        self.window = config.window_of(layer)

        self.qkv = qkv(load, config)
        inputs = config.num_attention_heads * self.width
        self.o_proj = RowParallelLinear(load, "o_proj", inputs, config.hidden_size)

        cache_group = CacheGroup(self.window)
        self.keys = load.buffer("keys", config.kv_heads, self.width, load.ops.dtype, cache_group)
        self.values = load.buffer(
            "values", config.kv_heads, self.width, load.ops.dtype, cache_group
        )

    def write_kv(self, x: Activations, batch: Batch) -> Tensor:
        """Returns the queries of x."""
        q, k, v = (torch.unflatten(each, 1, (-1, self.width)) for each in self.qkv(x))
        key_write = KVWrite(self.keys, k, self.qkv.k_norm, self.rotary)
        batch.write_kv(key_write, KVWrite(self.values, v))
        return q

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        q = self.write_kv(x, batch)  # [T, heads, width]
        batch.rotate_(q, self.rotary)
        keys = batch.cache[self.keys]
        values = batch.cache[self.values]
        tokens = batch.token_map(self.keys)
        out = self.ops.attention(q, keys, values, tokens, self.scale, self.window)
        return self.o_proj(out.flatten(1))


def dense_mlp(load: Loader, config: LlamaConfig, options: BuildOptions, layer: int) -> Sublayer:
    return MLP(load, config.hidden_size, config.intermediate_size)


def build(
    load: Loader,
    config: LlamaConfig,
    options: BuildOptions,
    qkv: type[QKV] = PlainQKV,
    mlp: Callable[[Loader, Any, BuildOptions, int], Sublayer] = dense_mlp,
) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)
    scale = config.head_width**-0.5

    def layer(index: int) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = GroupedQueryAttention(own / "self_attn", config, rope, scale, index, qkv)
        return DecoderLayer(own, config, self_attn, mlp(own / "mlp", config, options, index))

    return Decoder(load, config, [layer(index) for index in range(config.num_hidden_layers)])


LLAMA = ModelFamily("LlamaForCausalLM", LlamaConfig, build)
