"""The ops on a GPU: Triton kernels, and cuBLAS for unquantised dense products."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from baton_kernels.activations import Activations, Quantised, unquantised
from baton_kernels.gpu import (
    attention,
    indexer,
    latent_attention,
    products,
    ranking,
    routers,
    sampling,
    vectors,
)
from baton_kernels.gpu.cache_writes import write_caches
from baton_kernels.gpu.compressed_attention import compressed_attention
from baton_kernels.gpu.compression import compress
from baton_kernels.gpu.expanded_attention import expanded_attention, read_latents
from baton_kernels.gpu.experts import SortedPairs, expert_product, sort_pairs
from baton_kernels.gpu.matrices import Operand
from baton_kernels.gpu.pages import copy_pages
from baton_kernels.gpu.streams import merge_streams, update_streams
from baton_kernels.gpu.sums import sum_rows
from baton_kernels.gpu.target import Target, cdiv
from baton_kernels.grouped import Grouped
from baton_kernels.operands import (
    CacheWrite,
    Compression,
    Entries,
    ExpertShard,
    HyperWeights,
    Matrix,
    Norm,
    Paged,
    Rotation,
    SamplingRows,
    TokenMap,
)
from baton_kernels.reference import Ops

# Tokens in a step. Fewer would fill little of a tile, and repay no expansion.
_FEWEST_EXPANDED = 128
_LONGEST_EXPANDED = 2048


class TritonOps(Ops):
    """No op reads a tensor on the host, so a CUDA graph can capture any of them.

    In bf16, whatever is multiplied by FP8 weights or index keys is first quantised to FP8, as the
    model was trained. `Grouped` weights are unpacked to bf16 instead. In float32 nothing is
    quantised, and every product is IEEE.
    """

    name = "Triton"

    def __init__(
        self, dtype: torch.dtype, device: torch.device | str, target: Target | None = None
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"the Triton kernels compute in bfloat16 or float32, not {dtype}")
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self.target = target or Target.of(self.device)
        self.batch_invariant = self.target.deterministic

    # Weights

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Rows are dense, and the scales that one step of a product needs are adjacent."""
        device = "meta" if weight.is_meta else self.device
        dtype = self.dtype if scales is None else weight.dtype
        data = torch.empty(weight.shape, dtype=dtype, device=device).copy_(weight)
        if scales is not None:
            scales = _column_major(scales.float(), device)
        return Matrix(tuple(weight.shape), data, scales)

    def pack_grouped(self, weight: Grouped) -> Matrix:
        """The zeros lie as the scales do."""
        device = "meta" if weight.codes.is_meta else self.device
        own = replace(
            weight,
            codes=torch.empty(weight.codes.shape, dtype=torch.uint8, device=device).copy_(
                weight.codes
            ),
            scales=_column_major(weight.scales, device),
            zeros=None if weight.zeros is None else _column_major(weight.zeros, device),
            factors=None if weight.factors is None else _column_major(weight.factors, device),
        )
        return Matrix(weight.shape, own.codes, grouped=own)

    def input_for(self, x: Activations, weight: Matrix) -> Activations:
        if weight.scales is None or not self._multiplies_in_fp8:
            return unquantised(x)
        if isinstance(x, Tensor):
            return vectors.quantise(self.target, x)
        return Quantised(x.values, x.scales)

    def linear(self, x: Activations, weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self._uses_cublas(weight):
            return self._cublas_linear(unquantised(x), weight, dtype)
        splits = products.depth_splits(self.target, len(x), weight, self.dtype)
        inputs = Operand.of_input(self.input_for(x, weight), splits)
        weights = Operand.of_weight(weight, splits)
        if splits == 1:
            return products.product(self.target, inputs, weights, None, dtype)[:, 0]
        terms = products.product(self.target, inputs, weights, None, torch.float32)
        return sum_rows(self.target, terms, None, dtype)

    def linear_per_head(self, x: Tensor, weight: Matrix) -> Tensor:
        """The model is not trained to have these inputs quantised."""
        by_head = x.transpose(0, 1)
        if not self._uses_cublas(weight):
            return products.product(
                self.target, Operand.of(by_head), Operand.of_weight(weight), None, x.dtype
            )
        out = x.new_empty(*x.shape[:2], weight.shape[1])
        torch.bmm(by_head, weight.data.mT, out=out.transpose(0, 1))
        return out

    def merge_heads(self, x: Tensor, weight: Matrix, *, for_fp8: bool = False) -> Activations:
        weights = Operand.of_weight(weight)
        tile = products.quantising_tile(self.target, len(x), weights, self.dtype)
        if not (tile and for_fp8 and self._multiplies_in_fp8):
            return super().merge_heads(x, weight)
        heads, outputs, _ = weight.shape
        out = vectors.empty_quantised(x, len(x), heads * outputs)
        products.launch_product(
            self.target, Operand.of(x.transpose(0, 1)), weights, None, out, tile
        )
        return out

    def swiglu(self, x: Activations, gate: Matrix, up: Matrix, limit: float = inf) -> Tensor:
        inputs = self._input_operand(x, gate, up)
        weights = Operand.of_weight(gate), Operand.of_weight(up)
        return products.product(self.target, inputs, *weights, self.dtype, limit)[:, 0]

    def _input_operand(self, x: Activations, weight: Matrix, up: Matrix | None) -> Operand:
        """Gate and up share one input, which is FP8 only if they both are."""
        if up and up.scales is None:
            weight = up
        return Operand.of_input(self.input_for(x, weight))

    @property
    def _multiplies_in_fp8(self) -> bool:
        return self.dtype != torch.float32

    def _uses_cublas(self, weight: Matrix) -> bool:
        """It chooses its algorithm, and so its rounding, by the number of rows."""
        is_unquantised = weight.scales is None and weight.grouped is None
        return is_unquantised and not self.target.deterministic

    def _cublas_linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype) -> Tensor:
        if dtype == x.dtype:
            return x @ weight.data.T
        if x.is_cpu:  # which has no `out_dtype`
            return super().linear(x, weight, dtype)
        return torch.mm(x, weight.data.T, out_dtype=torch.float32).to(dtype)

    # Sums, norms and positions

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return unquantised(self.add_norm(x, None, 1, weight, eps)[1])

    def add_norm(
        self,
        x: Tensor,
        update: Tensor | None,
        factor: float,
        weight: Tensor,
        eps: float,
        *,
        for_fp8: bool = False,
    ) -> tuple[Tensor, Activations]:
        quantises = for_fp8 and self._multiplies_in_fp8
        return vectors.add_norm(self.target, x, update, factor, weight, eps, quantises=quantises)

    def mix_norm(
        self,
        streams: Tensor,
        update: Tensor | None,
        mixing: Tensor | None,
        hyper: HyperWeights,
        weight: Tensor,
        eps: float,
        *,
        for_fp8: bool = False,
    ) -> tuple[Tensor, Tensor, Activations]:
        quantises = for_fp8 and self._multiplies_in_fp8
        streams, partials = update_streams(self.target, streams, update, mixing, hyper.fn)
        return streams, *merge_streams(
            self.target, streams, partials, hyper, weight, eps, quantises=quantises
        )

    def sum_rows(
        self, rows: Tensor, places: Tensor | None, dtype: torch.dtype, addend: Tensor | None = None
    ) -> Tensor:
        return sum_rows(self.target, rows, places, dtype, addend=addend)

    def rotate_(self, x: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool) -> None:
        vectors.rotate_(self.target, x, Rotation(positions, table, interleaved))

    # The cache and attention

    def write_cache(
        self,
        cache: Paged,
        slots: Tensor,
        x: Tensor,
        *,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> None:
        self.write_caches(slots, [CacheWrite(cache, x, norm, rotation)])

    def write_caches(self, slots: Tensor, writes: Sequence[CacheWrite]) -> None:
        write_caches(self.target, slots, writes)

    def compress(
        self, compressions: Sequence[Compression], tokens: TokenMap, slots: Tensor, table: Tensor
    ) -> None:
        for compression in compressions:
            compress(self.target, compression, _dense(tokens), slots, table)

    def copy_pages(
        self, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
    ) -> None:
        copy_pages(self.target, caches, pages, data, gather=gather)

    def attention(
        self,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        tokens: TokenMap,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return attention.attention(
            self.target, queries, keys, values, _dense(tokens), scale, window
        )

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
    ) -> Tensor:
        return indexer.select_keys(self.target, queries, head_weights, keys, _dense(tokens), count)

    def latent_attention(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        latents: Paged,
        rope_keys: Paged,
        tokens: TokenMap,
        selected: Tensor | None,
        scale: float,
    ) -> Tensor:
        return latent_attention.latent_attention(
            self.target,
            latent_queries,
            rope_queries,
            latents,
            rope_keys,
            _dense(tokens),
            None if selected is None else selected.contiguous(),
            scale,
        )

    def compressed_attention(
        self,
        queries: Tensor,
        recent: Entries,
        window: int,
        compressed: Entries | None,
        selected: Tensor | None,
        sinks: Tensor,
        table: Tensor,
        eps: float,
        scale: float,
    ) -> Tensor:
        recent = replace(recent, tokens=_dense(recent.tokens))
        selected = None if selected is None else selected.contiguous()
        return compressed_attention(
            self.target, queries, recent, window, compressed, selected, sinks, table, eps, scale
        )

    def expands(self, tokens: int, key_count: int, longest: int) -> bool:
        """Up to twice as many keys as tokens, it also needs no more memory than the other form."""
        is_short_prompt = tokens >= _FEWEST_EXPANDED and longest <= _LONGEST_EXPANDED
        return is_short_prompt and key_count <= 2 * tokens and not self.target.deterministic

    def expanded_attention(
        self,
        queries: Tensor,
        latents: Paged,
        rope_keys: Paged,
        key_weight: Matrix,
        value_weight: Matrix,
        tokens: TokenMap,
        key_count: int,
        scale: float,
    ) -> Tensor:
        tokens = _dense(tokens)
        heads, _, nope = key_weight.shape
        c, k_rope = read_latents(self.target, latents, rope_keys, tokens, key_count)
        keys = c.new_empty(key_count, heads, nope)
        torch.bmm(c.expand(heads, -1, -1), key_weight.data, out=keys.transpose(0, 1))
        values = self.linear_per_head(c[:, None].expand(-1, heads, -1), value_weight)
        return expanded_attention(self.target, queries, keys, k_rope, values, tokens, scale)

    # Experts

    def route_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return routers.route_softmax(self.target, logits, count)

    def route_grouped(
        self,
        logits: Tensor,
        bias: Tensor,
        *,
        groups: int,
        kept_groups: int,
        count: int,
        normalise: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        return routers.route_grouped(
            self.target,
            logits,
            bias,
            groups=groups,
            kept_groups=kept_groups,
            count=count,
            normalise=normalise,
            scale=scale,
        )

    def route_softplus(
        self, logits: Tensor, bias: Tensor, count: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        return routers.route_softplus(self.target, logits, count, scale, bias=bias)

    def route_hashed(
        self, logits: Tensor, table: Tensor, tokens: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        count = table.shape[1]
        return routers.route_softplus(self.target, logits, count, scale, table=table, tokens=tokens)

    def experts(
        self,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        dtype: torch.dtype | None = None,
        shard: ExpertShard | None = None,
        limit: float = inf,
    ) -> Tensor:
        """Each expert's output is rounded. They are summed in float32, in `chosen` order."""
        held = gate.shape[0]
        shard = shard or ExpertShard(0, held)
        if shard.pairs is None:
            most_pairs = chosen.numel()
            rows_each = cdiv(chosen.numel(), shard.total)
        else:
            most_pairs = shard.pairs
            rows_each = cdiv(shard.pairs, held)
        own = range(shard.first, shard.first + held)
        pairs = sort_pairs(self.target, chosen, own, most_pairs)
        inner = self._expert_product(x, pairs, rows_each, gate, up, limit, reader=down)
        terms = unquantised(self._expert_product(inner, pairs, rows_each, down))
        return sum_rows(self.target, terms, pairs.places, dtype or self.dtype, weights=weights)

    def _expert_product(
        self,
        x: Activations,
        pairs: SortedPairs,
        rows_each: int,
        weight: Matrix,
        up: Matrix | None = None,
        limit: float = inf,
        reader: Matrix | None = None,
    ) -> Activations:
        """`reader` is the matrix that will multiply the result."""
        weights = Operand.of_weight(weight)
        shape = len(pairs.tokens), weight.shape[1]
        tile = products.quantising_tile(self.target, rows_each, weights, self.dtype)
        out: Activations
        if tile and reader and reader.scales is not None and self._multiplies_in_fp8:
            out = vectors.empty_quantised(pairs.tokens, *shape)
        else:
            out = pairs.tokens.new_empty(shape, dtype=self.dtype)
            tile = products.product_tile(
                self.target, rows_each, self.dtype, weights, gated=bool(up)
            )
        inputs = self._input_operand(x, weight, up)
        up_weights = Operand.of_weight(up) if up else None
        expert_product(self.target, inputs, pairs, weights, up_weights, out, tile, limit)
        return out

    # Sampling

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(self.target, logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        best = tokens.new_empty(len(logits), min(count, logits.shape[1]))
        if count:
            ranking.top_k(self.target, logits, best)
        order = logits.gather(1, best.long()).argsort(dim=1, descending=True, stable=True)
        best = best.gather(1, order)
        logprobs = logits.log_softmax(1)
        return (
            logprobs.gather(1, tokens.long()[:, None])[:, 0],
            best,
            logprobs.gather(1, best.long()),
        )


def _column_major(part: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty(part.mT.shape, dtype=part.dtype, device=device).mT.copy_(part)


def _dense(tokens: TokenMap) -> TokenMap:
    return replace(
        tokens, positions=tokens.positions.contiguous(), sequences=tokens.sequences.contiguous()
    )
