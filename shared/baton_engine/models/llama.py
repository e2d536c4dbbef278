"""The Llama family: grouped-query attention and a dense MLP."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.cache.groups import CacheGroup
from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.config import DecoderConfig, check_divides
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MLP, MergedLinear, RowParallelLinear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Activations


class LlamaConfig(DecoderConfig):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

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


class GroupedQueryAttention:
    def __init__(
        self, load: Loader, config: LlamaConfig, rope: Tensor, scale: float, layer: int
    ) -> None:
        self.ops = load.ops
        self.scale = scale
        self.rotary = Rotary(rope, interleaved=False)
        self.width = config.head_width
        self.window = config.window_of(layer)

        hidden = config.hidden_size
        heads = {
            "q_proj": config.num_attention_heads,
            "k_proj": config.kv_heads,
            "v_proj": config.kv_heads,
        }
        own = {name: load.topology.heads_of(count) for name, count in heads.items()}
        projections = [
            load.weight(name, (count * self.width, hidden), head_rows(own[name], self.width))
            for name, count in heads.items()
        ]
        self.qkv_proj = MergedLinear(load, *projections)
        self.o_proj = RowParallelLinear(load, "o_proj", heads["q_proj"] * self.width, hidden)

        cache_group = CacheGroup(self.window)
        self.keys = load.buffer("keys", config.kv_heads, self.width, load.ops.dtype, cache_group)
        self.values = load.buffer(
            "values", config.kv_heads, self.width, load.ops.dtype, cache_group
        )

    def write_kv(self, x: Activations, batch: Batch) -> Tensor:
        """Returns the queries of x."""
        q, k, v = (torch.unflatten(each, 1, (-1, self.width)) for each in self.qkv_proj(x))
        batch.write_kv(KVWrite(self.keys, k, rotary=self.rotary), KVWrite(self.values, v))
        return q

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        q = self.write_kv(x, batch)  # [T, heads, width]
        batch.rotate_(q, self.rotary)
        keys = batch.cache[self.keys]
        values = batch.cache[self.values]
        tokens = batch.token_map(self.keys)
        out = self.ops.attention(q, keys, values, tokens, self.scale, self.window)
        return self.o_proj(out.flatten(1))


def build(load: Loader, config: LlamaConfig, options: BuildOptions) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)
    scale = config.head_width**-0.5

    def layer(index: int) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = GroupedQueryAttention(own / "self_attn", config, rope, scale, index)
        mlp = MLP(own / "mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(own, config, self_attn, mlp)

    return Decoder(load, config, [layer(index) for index in range(config.num_hidden_layers)])


LLAMA = ModelFamily("LlamaForCausalLM", ("llama",), LlamaConfig, build)
