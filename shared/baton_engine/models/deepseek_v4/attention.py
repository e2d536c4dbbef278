"""Attention over a window of tokens, over compressed entries for all before, and over a sink."""

from torch import Tensor

from baton_engine.cache.groups import CacheGroup
from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.decoder import BuildOptions
from baton_engine.models.deepseek_v4.compressor import Compressor, Indexer, compress
from baton_engine.models.deepseek_v4.config import SPARSE_RATIO, V4Config
from baton_engine.models.layers import MergedLinear, Residual, RMSNorm, RowParallelLinear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Entries, fp8, unquantised


class EntryBuffers:
    """An entry is both key and value for every head. An FP8 cache spares its rotated end."""

    def __init__(
        self, load: Loader, config: V4Config, group: CacheGroup, options: BuildOptions
    ) -> None:
        rope_width = config.qk_rope_head_dim
        plain_dtype = fp8.DTYPE if options.fp8_cache else load.ops.dtype
        self.plain = load.buffer("plain", 1, config.head_dim - rope_width, plain_dtype, group)
        self.rotated = load.buffer("rotated", 1, rope_width, load.ops.dtype, group)

    def write(self, entries: Tensor, rotary: Rotary, batch: Batch) -> None:
        plain, rotated = entries[:, None].split([self.plain.width, self.rotated.width], dim=2)
        batch.write_kv(KVWrite(self.plain, plain), KVWrite(self.rotated, rotated, rotary=rotary))

    def read(self, batch: Batch) -> Entries:
        tokens = batch.token_map(self.plain)
        return Entries(batch.cache[self.plain], batch.cache[self.rotated], tokens)


class CompressedAttention:
    """out = wo_b·[wo_a·(each group of heads)], where a head gives Σₛ softmaxₛ(q·eₛ/√width)·eₛ.

    The entries e are those of the last tokens, and the compressed ones that the indexer selects,
    or all of them in a layer without an indexer. Ranks split the heads by whole groups.
    """

    def __init__(
        self, load: Loader, config: V4Config, ratio: int, rope: Tensor, options: BuildOptions
    ) -> None:
        hidden = config.hidden_size
        heads = config.num_attention_heads
        width = config.head_dim
        q_rank = config.q_lora_rank
        o_rank = config.o_lora_rank
        groups = config.o_groups
        own_heads = load.topology.heads_of(heads)
        own_groups = load.topology.heads_of(groups)

        self.ops = load.ops
        self.rotary = Rotary(rope, interleaved=True)
        self.window = config.sliding_window
        self.eps = config.rms_norm_eps
        self.scale = width**-0.5

        wq_a = load.weight("wq_a", (q_rank, hidden))
        wkv = load.weight("wkv", (width, hidden))
        self.wq_a_wkv = MergedLinear(load, wq_a, wkv)
        self.q_norm = RMSNorm(load / "q_norm", q_rank, self.eps, for_fp8=config.has_fp8_weights)
        self.kv_norm = RMSNorm(load / "kv_norm", width, self.eps)
        wq_b = load.weight("wq_b", (heads * width, q_rank), head_rows(own_heads, width))
        self.wq_b = load.pack(wq_b)
        self.q_shape = len(own_heads), width
        self.attn_sink = load.floats("attn_sink", (heads,), own_heads)

        group_width = heads // groups * width
        wo_a = load.weight("wo_a", (groups * o_rank, group_width), head_rows(own_groups, o_rank))
        self.wo_a = load.pack(wo_a.map(lambda w: w.unflatten(0, (len(own_groups), o_rank))))
        self.group_shape = len(own_groups), group_width
        self.wo_b = RowParallelLinear(load, "wo_b", groups * o_rank, hidden)

        self.recent = EntryBuffers(load, config, CacheGroup(self.window), options)
        self.compressed = None
        self.indexer = None
        self.compressors = []
        if ratio:
            own = load / "compressor"
            self.compressed = EntryBuffers(own, config, CacheGroup(tokens_per_entry=ratio), options)
            parts = self.compressed.plain, self.compressed.rotated
            self.compressors.append(Compressor(own, config, *parts))
        if ratio == SPARSE_RATIO:
            self.indexer = Indexer(load / "indexer", config, self.rotary, options)
            self.compressors.append(self.indexer.compressor)

    def write_kv(self, x: Activations, batch: Batch) -> Tensor:
        """Returns the low-rank queries of x."""
        q_a, kv = self.wq_a_wkv(x)
        self.recent.write(unquantised(self.kv_norm(Residual(kv))), self.rotary, batch)
        if self.compressors:
            compress(self.compressors, x, batch, self.rotary)
        return q_a

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        q_a = self.q_norm(Residual(self.write_kv(x, batch)))  # [T, q_rank]
        selected = self.indexer(x, q_a, batch) if self.indexer else None
        q = self.ops.linear(q_a, self.wq_b).view(len(x), *self.q_shape)
        out = self.ops.compressed_attention(
            q,
            self.recent.read(batch),
            self.window,
            self.compressed.read(batch) if self.compressed else None,
            selected,
            self.attn_sink,
            self.rotary.table,
            self.eps,
            self.scale,
        )
        by_group = out.view(len(x), *self.group_shape)
        return self.wo_b(self.ops.merge_heads(by_group, self.wo_a, for_fp8=self.wo_b.takes_fp8))
