"""Calls of every op as a server makes them: to compile, to time, and to check a back end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton_kernels import (
    CacheWrite,
    Compression,
    Entries,
    ExpertShard,
    HyperWeights,
    Matrix,
    Norm,
    Ops,
    Paged,
    Rotation,
    SamplingRows,
    TokenMap,
    fp8,
)
from baton_kernels.grouped import BITS, Code, Grouped


@dataclass(frozen=True)
class Sizes:
    """DeepSeek-V3.2's widths, and the steps to run at them."""

    hidden: int = 7168
    heads: int = 128
    query_rank: int = 1536
    latent: int = 512
    rope: int = 64
    head_width: int = 128
    index_heads: int = 64
    index_topk: int = 2048
    experts: int = 256
    experts_per_token: int = 8
    expert_width: int = 2048
    vocab: int = 129280
    ranks: int = 8  # that split the experts, and perhaps the heads
    page_size: int = 64
    context: int = 8192
    window: int = 4096  # Mistral 7B's, since V3.2 has none
    streams: int = 4  # these three are DeepSeek-V4's, whose entries are as wide as a latent
    recent_entries: int = 128
    dense_ratio: int = 128
    prefill_tokens: int = 2048
    short_prompt: int = 2048
    decode_sequences: int = 64
    decode_tokens: int = 2  # of each sequence: its last, and a draft


# Small enough for Triton's interpreter.
TOY = Sizes(
    hidden=128, heads=16, query_rank=32, latent=32, rope=8, head_width=16, index_heads=4,
    index_topk=8, experts=16, experts_per_token=2, expert_width=24, vocab=301, ranks=8,
    page_size=4, context=16, window=6, prefill_tokens=3, short_prompt=4, decode_sequences=2,
    decode_tokens=2, streams=2, recent_entries=6, dense_ratio=8,
)  # fmt: skip

_SPARSE_RATIO = 4


@dataclass(frozen=True)
class WeightFormat:
    """FP8 or unquantised weights if it has no code."""

    name: str
    code: Code | None = None
    group: int = 0
    scales: torch.dtype = torch.float32


UNQUANTISED = WeightFormat("")
FP8 = WeightFormat("FP8")
INT4 = WeightFormat("int4", "int4", 128, torch.float16)  # with zeros, as in AWQ
INT8 = WeightFormat("int8", "int8", 32, torch.float16)
NVFP4 = WeightFormat("NVFP4", "fp4", 16, fp8.DTYPE)  # with factors


@dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[], object]
    flops: int
    moved: int  # the fewest bytes that must cross device memory
    fp8: bool = False  # whether the FP8 tensor cores set the limit


def workloads(ops: Ops, sizes: Sizes) -> Iterator[Workload]:
    """Operands are made as each is asked for. On the meta device they take no memory."""
    prefill = _Step(ops, sizes, "prefill", 1, sizes.prefill_tokens)
    decode = _Step(ops, sizes, "decode", sizes.decode_sequences, sizes.decode_tokens)
    single = _Step(ops, sizes, "one sequence", 1, sizes.decode_tokens)
    for step in prefill, decode, single:
        yield step.linear(sizes.query_rank + sizes.latent + sizes.rope, sizes.hidden)
        yield step.swiglu()
        yield step.experts(FP8)
        yield step.experts(UNQUANTISED)
    for step in prefill, single:
        for heads in sizes.heads, sizes.heads // sizes.ranks:
            yield step.latent_attention(heads, ops.dtype, sparse=True)
            yield step.latent_attention(heads, fp8.DTYPE, sparse=True)
            yield step.latent_attention(heads, ops.dtype, sparse=False)
            yield step.latent_attention(heads, fp8.DTYPE, sparse=False)
        yield step.linear_per_head()
        yield step.attention()
        yield step.attention(sizes.window)
    yield decode.latent_attention(sizes.heads, fp8.DTYPE, sparse=True)
    yield prefill.linear(sizes.hidden, sizes.heads * sizes.head_width)
    yield prefill.experts(INT4)
    yield decode.experts(NVFP4)
    yield single.linear(sizes.query_rank + sizes.latent + sizes.rope, sizes.hidden, INT8)
    short_prompt = _Step(
        ops, replace(sizes, context=sizes.short_prompt), "short prompt", 1, sizes.short_prompt
    )
    yield short_prompt.expanded_attention(ops.dtype)
    yield short_prompt.expanded_attention(fp8.DTYPE)
    yield prefill.select_keys()
    yield decode.select_keys()
    yield _Step(ops, sizes, "no drafts", sizes.decode_sequences, 1).select_keys()
    yield prefill.compressed_attention(sizes.heads, ops.dtype, _SPARSE_RATIO)
    yield single.compressed_attention(sizes.heads // sizes.ranks, ops.dtype, sizes.dense_ratio)
    yield decode.compressed_attention(sizes.heads, fp8.DTYPE, _SPARSE_RATIO)
    yield prefill.compression(fp8.DTYPE, _SPARSE_RATIO)
    yield prefill.compression(ops.dtype, sizes.dense_ratio)
    yield prefill.hyper_connection()
    yield single.hyper_connection()
    yield from prefill.vectors()
    yield from prefill.routers()
    yield from prefill.page_copies()
    yield from decode.sampling()


class _Step:
    """Random operands for the last `length` tokens of each of some full contexts."""

    def __init__(self, ops: Ops, sizes: Sizes, name: str, sequences: int, length: int) -> None:
        self.ops = ops
        self.sizes = sizes
        self.name = name
        self.sequences = sequences
        self.length = length
        self.count = sequences * length
        self.cached = sequences * sizes.context
        self.visible = self.count * (2 * sizes.context - length + 1) // 2  # token-key pairs
        self.pages = self.cached // sizes.page_size
        index = torch.arange(self.count, dtype=torch.int32, device=ops.device)
        table = self._random(self.pages).argsort().int().view(sequences, -1)
        self.tokens = TokenMap(sizes.context - length + index % length, index // length, table)

    def linear(self, outputs: int, inputs: int, form: WeightFormat = FP8) -> Workload:
        x = self._activations(inputs)
        weight = self._matrix(outputs, inputs, form=form)
        run = partial(self.ops.linear, x, weight)
        moved = x.nbytes + weight.nbytes + self.count * outputs * x.itemsize
        return self._workload(
            f"{form.name} linear {outputs}×{inputs}", run, x.numel() * outputs, moved, form is FP8
        )

    def linear_per_head(self) -> Workload:
        s = self.sizes
        x = self._activations(s.heads, s.latent)
        weight = self._matrix(s.heads, s.head_width, s.latent)
        run = partial(self.ops.merge_heads, x, weight, for_fp8=True)
        moved = x.nbytes + weight.nbytes + x.nbytes // s.latent * s.head_width
        return self._workload("FP8 linear per head", run, x.numel() * s.head_width, moved)

    def swiglu(self) -> Workload:
        width = self.sizes.expert_width
        x = self._activations(self.sizes.hidden)
        gate, up = (self._matrix(width, self.sizes.hidden) for _ in range(2))
        run = partial(self.ops.swiglu, x, gate, up)
        moved = x.nbytes + 2 * gate.nbytes + self.count * width * x.itemsize
        return self._workload("FP8 SwiGLU", run, 2 * x.numel() * width, moved, True)

    def experts(self, form: WeightFormat) -> Workload:
        """One rank's share, when the tokens of all the ranks spread evenly over the experts."""
        s = self.sizes
        x = self._random(self.count * s.ranks, s.hidden).to(self.ops.activation_dtype)
        held = s.experts // s.ranks
        pairs = self.count * s.experts_per_token
        gate, up = (self._matrix(held, s.expert_width, s.hidden, form=form) for _ in "gu")
        down = self._matrix(held, s.hidden, s.expert_width, form=form)
        weights = self._random(len(x), s.experts_per_token)
        chosen = (torch.arange(weights.numel(), device=x.device) % s.experts).int()
        operands = self.ops.input_for(x, gate), chosen.view(weights.shape), weights, gate, up, down
        run = partial(self.ops.experts, *operands, None, ExpertShard(0, s.experts))
        moved = 2 * x.nbytes + 3 * gate.nbytes // held * min(held, pairs)
        name = f"{form.name} experts".lstrip()
        return self._workload(name, run, 3 * pairs * s.hidden * s.expert_width, moved, form is FP8)

    def latent_attention(self, heads: int, dtype: torch.dtype, *, sparse: bool) -> Workload:
        s = self.sizes
        queries = self._activations(heads, s.latent), self._activations(heads, s.rope)
        caches = self._cache(1, s.latent, dtype), self._cache(1, s.rope, self.ops.dtype)
        selected = None
        pairs = self.visible
        if sparse:
            seen_by_all = s.context - self.length
            selected = self._random(self.count, seen_by_all).topk(s.index_topk).indices
            selected = selected.sort().values.int()
            pairs = selected.numel()
        run = partial(self.ops.latent_attention, *queries, *caches, self.tokens, selected, 0.05)
        keys = sum(map(_nbytes, caches)) // self.cached * min(pairs, self.cached)
        name = f"{'sparse' if sparse else 'dense'} latent attention, {heads} heads"
        name += ", FP8 cache" if dtype == fp8.DTYPE else ""
        moved = keys + 2 * queries[0].nbytes + queries[1].nbytes
        return self._workload(name, run, pairs * heads * (2 * s.latent + s.rope), moved)

    def expanded_attention(self, dtype: torch.dtype) -> Workload:
        s = self.sizes
        queries = self._activations(s.heads, s.head_width + s.rope)
        caches = self._cache(1, s.latent, dtype), self._cache(1, s.rope, self.ops.dtype)
        key_weight = self._matrix(s.heads, s.latent, s.head_width, form=UNQUANTISED)
        weights = key_weight, self._matrix(s.heads, s.head_width, s.latent)
        scale = (s.latent * s.head_width) ** -0.5  # the weights are not scaled down
        operands = queries, *caches, *weights, self.tokens, self.cached, scale
        each_head = (
            self.visible * (2 * s.head_width + s.rope) + 2 * self.cached * s.latent * s.head_width
        )
        name = "unabsorbed latent attention" + (", FP8 cache" if dtype == fp8.DTYPE else "")
        run = partial(self.ops.expanded_attention, *operands)
        return self._workload(name, run, s.heads * each_head, 2 * queries.nbytes)

    def attention(self, window: int | None = None) -> Workload:
        """V3.2 has none, so this one has 32 query heads and 8 key heads, as Llama 3 8B does."""
        heads = self.sizes.heads // 4
        width = self.sizes.head_width
        queries = self._activations(heads, width)
        keys, values = (self._cache(heads // 4, width, self.ops.dtype) for _ in range(2))
        run = partial(self.ops.attention, queries, keys, values, self.tokens, width**-0.5, window)
        context = self.sizes.context
        reach = window or context
        positions = range(context - self.length, context)
        pairs = self.sequences * sum(min(position + 1, reach) for position in positions)
        keys_read = min(reach + self.length - 1, context)  # of each sequence
        moved = 2 * (queries.nbytes + _nbytes(keys) // context * keys_read)
        name = "grouped-query attention" if window is None else "sliding-window attention"
        return self._workload(name, run, 2 * pairs * heads * width, moved)

    def select_keys(self) -> Workload:
        s = self.sizes
        queries = self._activations(s.index_heads, s.head_width)
        weights = self._random(*queries.shape[:2])
        keys = self._cache(1, s.head_width, fp8.DTYPE)
        run = partial(self.ops.select_keys, queries, weights, keys, self.tokens, s.index_topk)
        moved = queries.nbytes + _nbytes(keys) + 4 * self.count * s.index_topk
        return self._workload("indexer", run, self.visible * queries[0].numel(), moved, True)

    def compressed_attention(self, heads: int, dtype: torch.dtype, ratio: int) -> Workload:
        s = self.sizes
        queries = self._activations(heads, s.latent)
        recent = Entries(*self._entry_caches(dtype), self.tokens)
        far_tokens = replace(self.tokens, tokens_per_entry=ratio)
        compressed = Entries(*self._entry_caches(dtype), far_tokens)
        seen = (s.context - self.length) // ratio
        selected = None
        if ratio == _SPARSE_RATIO:
            seen = min(seen, s.index_topk // 2)
            scores = self._random(self.count, (s.context - self.length) // ratio)
            selected = scores.topk(seen).indices.sort().values.int()
        sinks, table = self._random(heads), self._random(s.context, s.rope)
        operands = recent, s.recent_entries, compressed, selected, sinks, table, 1e-6, 0.05
        run = partial(self._attend_to_entries, queries, *operands)
        pairs = self.count * (seen + s.recent_entries)
        entry_bytes = (_nbytes(recent.plain) + _nbytes(recent.rotated)) // self.cached
        moved = entry_bytes * min(pairs, self.cached // ratio) + 2 * queries.nbytes
        name = f"attention at ratio {ratio}, {heads} heads"
        name += ", FP8 cache" if dtype == fp8.DTYPE else ""
        return self._workload(name, run, 2 * pairs * heads * s.latent, moved)

    def _attend_to_entries(self, queries: Tensor, *operands: Any) -> Tensor:
        """On a copy, since the op overwrites its queries and a workload is run many times."""
        return self.ops.compressed_attention(queries.clone(), *operands)

    def compression(self, dtype: torch.dtype, ratio: int) -> Workload:
        s = self.sizes
        projected = s.latent * (2 if ratio == _SPARSE_RATIO else 1)
        states = self._cache(1, 2 * projected, torch.float32)
        norm = Norm(self._random(s.latent), None, 1e-6)
        caches = self._entry_caches(dtype)
        compression = Compression(states, self._random(ratio, projected), norm, caches)
        operands = self.tokens, self.tokens.positions, self._random(s.context, s.rope)
        run = partial(self.ops.compress, [compression], *operands)
        moved = states.values.nbytes // self.cached * self.count
        return self._workload(f"compression at ratio {ratio}", run, 0, moved)

    def hyper_connection(self) -> Workload:
        n = self.sizes.streams
        hidden = self.sizes.hidden
        gates = n * (n + 2)
        streams = self._activations(n, hidden)
        fn = self._random(gates, n * hidden) / (n * hidden) ** 0.5
        hyper = HyperWeights(fn, self._random(gates), self._random(gates), 1e-6, 20)
        operands = streams, self._activations(hidden), self._random(self.count, gates - n), hyper
        run = partial(self.ops.mix_norm, *operands, self._random(hidden), 1e-6, for_fp8=True)
        moved = 2 * streams.nbytes + fn.nbytes
        return self._workload("hyper-connection", run, self.count * fn.numel(), moved)

    def vectors(self) -> Iterator[Workload]:
        ops = self.ops
        s = self.sizes
        positions = self.tokens.positions
        x = self._activations(s.hidden)
        table = self._random(s.context, s.rope)
        operands = x, x.clone(), 1, self._random(s.hidden), 1e-6
        run: Callable[[], object] = partial(ops.add_norm, *operands, for_fp8=True)
        yield self._workload("residual sum and RMS norm", run, 0, 4 * x.nbytes + x.numel())
        x = self._activations(s.heads, s.head_width + s.rope)[..., s.head_width :]
        run = partial(ops.rotate_, x, positions, table, interleaved=True)
        yield self._workload("RoPE", run, 0, 2 * x.nbytes)

        rms = Norm(self._random(s.latent), None, 1e-6)
        layer = Norm(self._random(s.head_width), self._random(s.head_width), 1e-6)
        for name, latent_dtype in ("write KV", ops.dtype), ("write FP8 KV", fp8.DTYPE):
            writes = [
                CacheWrite(
                    self._cache(1, width, dtype), self._activations(1, width), norm, rotation
                )
                for width, dtype, norm, rotation in (
                    (s.latent, latent_dtype, rms, None),
                    (s.rope, ops.dtype, None, Rotation(positions, table, True)),
                    (s.head_width, fp8.DTYPE, layer, Rotation(positions, table, False)),
                )
            ]
            moved = sum(w.x.nbytes + w.x.numel() * w.cache.values.itemsize for w in writes)
            yield self._workload(name, partial(ops.write_caches, positions, writes), 0, moved)

    def routers(self) -> Iterator[Workload]:
        count = self.sizes.experts_per_token
        logits = self._random(self.count, self.sizes.experts)
        grouped = partial(self.ops.route_grouped, logits, self._random(self.sizes.experts))
        run = partial(grouped, groups=8, kept_groups=4, count=count, normalise=True, scale=2.5)
        yield self._workload("grouped router", run, 0, logits.nbytes)
        run = partial(self.ops.route_softmax, logits, count)
        yield self._workload("softmax router", run, 0, logits.nbytes)
        run = partial(self.ops.route_softplus, logits, self._random(self.sizes.experts), count, 1.5)
        yield self._workload("softplus router", run, 0, logits.nbytes)

    def page_copies(self) -> Iterator[Workload]:
        cache = self._cache(1, self.sizes.latent, self.ops.dtype).values.view(torch.uint8)
        operands = [cache], self.tokens.page_table.flatten(), torch.zeros_like(cache).view(-1)
        for name in "gather", "scatter":
            run = partial(self.ops.copy_pages, *operands, gather=name == "gather")
            yield self._workload(f"{name} pages", run, 0, 2 * cache.nbytes)

    def sampling(self) -> Iterator[Workload]:
        logits = 3 * self._random(self.count, self.sizes.vocab)
        ones = logits.new_ones(self.count)
        tokens = self.tokens.sequences
        rows = SamplingRows(ones, (0 * ones).int(), 0.95 * ones, 0 * ones, tokens.long())
        yield self._workload("top-p", partial(self.ops.sample, logits, rows), 0, logits.nbytes)
        run = partial(self.ops.logprobs, logits, tokens, 5)
        yield self._workload("logprobs", run, 0, logits.nbytes)

    def _workload(
        self, name: str, run: Callable[[], object], products: int, moved: int, fp8: bool = False
    ) -> Workload:
        return Workload(f"{name}, {self.name}", run, 2 * products, moved, fp8)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.ops.device)

    def _activations(self, *shape: int) -> Tensor:
        return self._random(self.count, *shape).to(self.ops.activation_dtype)

    def _stored(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        values = self._random(*shape).to(dtype)
        if dtype != fp8.DTYPE:
            return values, None
        return values, torch.ones(*shape[:-1], fp8.blocks(shape[-1]), device=values.device)

    def _matrix(self, *shape: int, form: WeightFormat = FP8) -> Matrix:
        if form.code is None:
            return self.ops.pack(*self._stored(shape, fp8.DTYPE if form is FP8 else self.ops.dtype))
        *rows, inputs = shape
        groups = -(-inputs // form.group)
        weight = Grouped(
            form.code,
            inputs,
            form.group,
            codes=self._bytes(*rows, -(-inputs * BITS[form.code] // 8)),
            scales=(self._random(*rows, groups).abs() / 8).to(form.scales),
            zeros=self._bytes(*rows, groups) if form is INT4 else None,
            factors=self._random(*rows, 1) if form is NVFP4 else None,
        )
        return self.ops.pack_grouped(weight)

    def _bytes(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.ops.device)

    def _cache(self, heads: int, width: int, dtype: torch.dtype) -> Paged:
        return Paged(*self._stored((self.pages, heads, self.sizes.page_size, width), dtype))

    def _entry_caches(self, dtype: torch.dtype) -> tuple[Paged, Paged]:
        s = self.sizes
        return self._cache(1, s.latent - s.rope, dtype), self._cache(1, s.rope, self.ops.dtype)


def _nbytes(cache: Paged) -> int:
    return cache.values.nbytes + (0 if cache.scales is None else cache.scales.nbytes)
