"""The Llama family: grouped-query attention and a dense MLP."""

from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.models.batch import Batch, Rotary
from baton_engine.models.config import DecoderConfig, check_divides
from baton_engine.models.decoder import Block, Decoder, Options
from baton_engine.models.layers import MLP, Linear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Paged


class LlamaConfig(DecoderConfig):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        if layout.head_shards % self.key_heads:
            check_divides(self.key_heads, "key heads", layout.head_shards)


class GroupedQueryAttention:
    def __init__(self, load: Loader, config: LlamaConfig, rope: Tensor, scale: float) -> None:
        self.ops, self.group, self.scale = load.ops, load.topology.heads, scale
        self.rotary = Rotary(rope, interleaved=False)
        hidden, self.width = config.hidden_size, config.head_width
        heads = {
            "q_proj": config.num_attention_heads,
            "k_proj": config.key_heads,
            "v_proj": config.key_heads,
        }
        own = {name: load.topology.heads_of(count) for name, count in heads.items()}
        self.own_heads = [len(share) for share in own.values()]
        self.qkv = load.pack(
            *(
                load.weight(name, (count * self.width, hidden), head_rows(own[name], self.width))
                for name, count in heads.items()
            )
        )
        self.all_values = config.num_attention_heads * self.width
        self.output = Linear(load, "o_proj", self.all_values, hidden, self.group)
        self.keys = load.buffer("keys", config.key_heads, self.width, load.ops.dtype)
        self.values = load.buffer("values", config.key_heads, self.width, load.ops.dtype)

    def remember(self, x: Tensor, batch: Batch) -> tuple[Tensor, Paged, Paged]:
        """The queries of x, and the caches, which now hold its keys and values."""
        qkv = self.ops.linear(x, self.qkv).view(len(x), sum(self.own_heads), self.width)
        q, k, v = qkv.split_with_sizes(self.own_heads, dim=1)  # each [T, heads, width]
        return q, batch.store(self.keys, k, rotary=self.rotary), batch.store(self.values, v)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, keys, values = self.remember(x, batch)
        batch.rotate_(q, self.rotary)
        out = self.ops.attention(q, keys, values, batch.own, self.scale)
        return self.output(self.group.join(out.flatten(1), self.all_values))


def build(load: Loader, config: LlamaConfig, options: Options) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)

    def block(load: Loader) -> Block:
        attention = GroupedQueryAttention(load / "self_attn", config, rope, config.head_width**-0.5)
        mlp = MLP(load / "mlp", config.hidden_size, config.intermediate_size)
        return Block(load, config, attention, mlp)

    blocks = [block(load / "model.layers" / i) for i in range(config.num_hidden_layers)]
    return Decoder(load, config, blocks)
