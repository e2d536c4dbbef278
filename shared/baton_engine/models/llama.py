"""The Llama family: grouped-query attention and a dense MLP."""

from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.cache.groups import CacheGroup
from baton_engine.models.batch import Batch, Rotary
from baton_engine.models.config import DecoderConfig, check_divides
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MLP, Linear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Paged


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

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        if layout.head_shards % self.kv_heads:
            check_divides(self.kv_heads, "key heads", layout.head_shards)


class GroupedQueryAttention:
    def __init__(
        self, load: Loader, config: LlamaConfig, rope: Tensor, scale: float, layer: int
    ) -> None:
        self.ops = load.ops
        self.group = load.topology.heads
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
        self.own_heads = [len(shard) for shard in own.values()]
        projections = [
            load.weight(name, (count * self.width, hidden), head_rows(own[name], self.width))
            for name, count in heads.items()
        ]
        self.qkv_proj = load.pack(*projections)
        self.all_values = config.num_attention_heads * self.width
        self.o_proj = Linear(load, "o_proj", self.all_values, hidden, self.group)

        cache_group = CacheGroup(self.window)
        self.keys = load.buffer("keys", config.kv_heads, self.width, load.ops.dtype, cache_group)
        self.values = load.buffer(
            "values", config.kv_heads, self.width, load.ops.dtype, cache_group
        )

    def write_kv(self, x: Tensor, batch: Batch) -> tuple[Tensor, Paged, Paged]:
        """The queries of x, and the caches, which now hold its keys and values."""
        qkv = self.ops.linear(x, self.qkv_proj).view(len(x), sum(self.own_heads), self.width)
        q, k, v = qkv.split_with_sizes(self.own_heads, dim=1)  # each [T, heads, width]
        keys = batch.write_kv(self.keys, k, rotary=self.rotary)
        values = batch.write_kv(self.values, v)
        return q, keys, values

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, keys, values = self.write_kv(x, batch)
        batch.rotate_(q, self.rotary)
        tokens = batch.token_map(self.keys)
        out = self.ops.attention(q, keys, values, tokens, self.scale, self.window)
        return self.o_proj(self.group.gather_columns(out.flatten(1), self.all_values))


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
