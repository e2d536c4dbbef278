"""Every op in plain PyTorch. These define the results; a back end overrides them for speed.

T is the number of tokens, and may be 0. Activations may be views, but their last axis is dense.
Every top-k breaks ties towards the lowest index.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels import fp8, noise
from baton_kernels.activations import Activations, unquantised
from baton_kernels.grouped import Grouped
from baton_kernels.operands import (
    CacheWrite,
    ExpertShard,
    Matrix,
    Norm,
    Paged,
    PagedShape,
    Rotation,
    SamplingRows,
    TokenMap,
)

_QUERY_BLOCK = 64  # bounds the score matrices, so that memory grows linearly with a prompt


class Ops:
    """The ops for one rank. `dtype` is the least precision that weights and products may have."""

    name = "PyTorch reference"
    batch_invariant = False  # whether a token's result ignores its batch and the thread count
    replays = False  # whether `record` saves any time
    sums_exactly = False  # whether float64 sums of `experts` are the same however they are split

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.activation_dtype = torch.float32

    def record(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Call a function of fixed tensors. Returns its result, and a way to call it again.

        The tensors' values may change in between, but must not steer the function's Python. A
        later call may overwrite the result.
        """
        return function(), function

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a tensor that is kept for good, and read at every step."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    # Weights

    def sharing_weights(self, path: str, size: int, contents: str) -> AbstractContextManager[None]:
        """Within the block, `pack` may keep its `size` bytes in a file that other processes map.

        All that name the same `contents` must pack the same weights in the same order.
        """
        return nullcontext()

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Take a checkpoint's weight [..., out, in] into this back end's own memory and layout.

        FP8 comes with float32 scales [..., out, ⌈in/128⌉] and stays FP8. Meta tensors give a meta
        matrix of the same size as the real one.
        """
        device = "meta" if weight.is_meta else self.device
        if scales is None:
            return Matrix(tuple(weight.shape), weight.to(device, self.dtype, copy=True))
        return Matrix(tuple(weight.shape), weight.to(device, copy=True), scales.to(device))

    def pack_grouped(self, weight: Grouped) -> Matrix:
        """`pack` for integers and FP4, which stay as small as they come."""
        device = "meta" if weight.codes.is_meta else self.device
        own = weight.map(lambda part: part.to(device, copy=True).contiguous())
        return Matrix(weight.shape, own.codes, grouped=own)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Rows [T, in] of a matrix that is not FP8, by int32 index."""
        if table.grouped:
            return (
                table.grouped.map(lambda part: part[tokens]).dequantise().to(self.activation_dtype)
            )
        return table.data[tokens].to(self.activation_dtype)

    def input_for(self, x: Activations, weight: Matrix) -> Activations:
        """x in the form in which this back end multiplies it by that matrix, and in no other."""
        return unquantised(x)

    def linear(self, x: Activations, weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        """[T, in] → [T, out], as `dtype` or else as x."""
        x = unquantised(x)
        return (x.float() @ _dense(weight).T).to(dtype or x.dtype)

    def linear_per_head(self, x: Tensor, weight: Matrix) -> Tensor:
        """[T, heads, in] → [T, heads, out], each head by its own matrix of the stack."""
        return torch.einsum("thi,hoi->tho", x.float(), _dense(weight)).to(x.dtype)

    def merge_heads(self, x: Tensor, weight: Matrix, *, for_fp8: bool = False) -> Activations:
        """`linear_per_head` as [T, heads·out]. `for_fp8` says that only FP8 weights read it."""
        return self.linear_per_head(x, weight).flatten(1)

    def swiglu(self, x: Activations, gate: Matrix, up: Matrix) -> Tensor:
        """silu(gate·x) ⊙ up·x: [T, in] → [T, out]."""
        x = unquantised(x)
        return _swiglu(x.float(), _dense(gate), _dense(up)).to(x.dtype)

    # Sums, norms and positions

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """factor·x, for x [T, width]."""
        return x * factor

    def add(self, x: Tensor, y: Tensor, factor: float = 1) -> Tensor:
        """x + factor·y, both [T, width]."""
        return x + (y if factor == 1 else y * factor)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x is [T, width]; the weight is float32."""
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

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
        """x + factor·update, and its RMS norm. `for_fp8` says that FP8 weights read the norm."""
        total = x if update is None else self.add(x, update, factor)
        return total, self.rms_norm(total, weight, eps)

    def sum_rows(
        self, rows: Tensor, places: Tensor | None, dtype: torch.dtype, addend: Tensor | None = None
    ) -> Tensor:
        """Σⱼ rows[placesⱼ] as `dtype`, plus the addend. Places are int32 [T, count]; −1 is none.

        Without places, the rows are [T, count, width] already.
        """
        if places is None:
            total = rows.sum(1)
        else:
            total = rows.new_zeros(len(places), rows.shape[1])
            for column in places.T:
                tokens = torch.where(column >= 0)[0]
                total.index_add_(0, tokens, rows[column[tokens]])
        return total.to(dtype) if addend is None else self.add(total.to(dtype), addend)

    def rotate_(self, x: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool) -> None:
        """RoPE, in place, on the first R values of each head of x [T, heads, width].

        A float32 table row [R] holds a position's cosines, then its sines. Pairs are (2i, 2i+1)
        when interleaved, and (i, i+R/2) otherwise.
        """
        width = table.shape[-1]
        cos, sin = table[positions][:, None].chunk(2, dim=-1)
        if interleaved:
            first = x[..., 0:width:2]
            second = x[..., 1:width:2]
        else:
            first = x[..., : width // 2]
            second = x[..., width // 2 : width]
        rotated_first = first * cos - second * sin
        second[:] = second * cos + first * sin
        first[:] = rotated_first

    # The cache and attention

    def allocate_kv(self, pages: int, page_size: int, shapes: Sequence[PagedShape]) -> list[Paged]:
        """The uninitialised KV buffers of one attention layer. FP8 gets its scales.

        They are allocated together so that a back end may interleave them.
        """
        buffers = []
        for shape in shapes:
            slots = (pages, shape.heads, page_size)
            values = self.empty((*slots, shape.width), shape.dtype)
            scales = None
            if shape.dtype == fp8.DTYPE:
                scales = self.empty((*slots, fp8.blocks(shape.width)), torch.float32)
            buffers.append(Paged(values, scales))
        return buffers

    def write_cache(
        self,
        cache: Paged,
        slots: Tensor,
        x: Tensor,
        *,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> None:
        """Normalise each head of x [T, heads, width], rotate it, and store it. May overwrite x.

        Slots are int32, page × page_size + offset. FP8 is scaled.
        """
        if norm is not None:
            x = _normalise(x, norm)
        if rotation is not None:
            self.rotate_(x, rotation.positions, rotation.table, interleaved=rotation.interleaved)
        where = slots // cache.page_size, slice(None), slots % cache.page_size
        if cache.scales is None:
            cache.values[where] = x.to(cache.values.dtype)
        else:
            cache.values[where], cache.scales[where] = fp8.quantise(x)

    def write_caches(self, slots: Tensor, writes: Sequence[CacheWrite]) -> None:
        """`write_cache` for buffers that have the same slots and the same number of heads."""
        for write in writes:
            self.write_cache(write.cache, slots, write.x, norm=write.norm, rotation=write.rotation)

    def copy_pages(
        self, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
    ) -> None:
        """Copy int32 `pages` of each cache in turn to flat `data`, or else back from it.

        A cache is the uint8 view [pages, heads, page_size, bytes] of a tensor from `allocate_kv`,
        and may be a slice along its heads. No page may be written twice.
        """
        for cache, piece in zip(caches, split_pages(data, caches, len(pages)), strict=True):
            if gather:
                torch.index_select(cache, 0, pages, out=piece)
            else:
                cache.index_copy_(0, pages.long(), piece)

    def attention(
        self,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        tokens: TokenMap,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Causal grouped-query attention over unquantised pages: [T, heads, width] → the same.

        With a sliding `window`, the token at position p sees the positions (p − window, p]. What
        lies before the window of a sequence's earliest token is never read, so it may be freed.
        """
        if window is not None and window < 1:
            raise ValueError(f"window must be positive, not {window}")
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for rows, pages, span, visible in _query_blocks(tokens, window):
            k = _read(keys, pages, span)  # [G, S, D]
            v = _read(values, pages, span)
            q = queries[rows].float().unflatten(1, (len(k), -1))  # [t, G, heads/G, D]
            scores = torch.einsum("tghd,gsd->tghs", q, k) * scale
            p = scores.masked_fill(~visible[:, None, None], -inf).softmax(-1)
            out[rows] = torch.einsum("tghs,gsd->tghd", p, v).flatten(1, 2)
        return out

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
    ) -> Tensor:
        """The `count` visible positions s with the highest Σₕ wₕ·ReLU(qₕ·kₛ), for each token.

        Queries are [T, heads, width], float32 weights [T, heads], and keys have one head. The
        result is int32 [T, count], ascending, then padded with −1.
        """
        out = queries.new_full((len(queries), count), -1, dtype=torch.int32)
        for rows, pages, span, visible in _query_blocks(tokens):
            k = _read(keys, pages, span)[0]  # [S, D]
            scores = torch.einsum(
                "th,ths->ts", head_weights[rows], (queries[rows].float() @ k.T).relu()
            )
            best = _top(scores.masked_fill(~visible, -inf), count).sort(-1).values
            out[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1).int()
        return out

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
        """Σₛ pₛ·cₛ, where p = softmax(scale·(q_latent·cₛ + q_rope·kₛ)): [T, heads, C] → the same.

        s runs over `selected`, as `select_keys` returns it, or over every visible position.
        Both caches have one head, and only the latents may be FP8.
        """
        out = torch.empty_like(latent_queries, memory_format=torch.contiguous_format)
        for rows, pages, span, visible in _query_blocks(tokens):
            length = len(span)
            c = _read(latents, pages, span)[0]  # [S, C]
            k = _read(rope_keys, pages, span)[0]
            if selected is not None:  # −1 lands in the spare last column
                chosen = visible.new_zeros(len(visible), length + 1)
                chosen.scatter_(1, selected[rows].long() % (length + 1), True)
                visible = chosen[:, :length]
            scores = (latent_queries[rows].float() @ c.T + rope_queries[rows].float() @ k.T) * scale
            out[rows] = scores.masked_fill(~visible[:, None], -inf).softmax(-1) @ c
        return out

    def expands(self, tokens: int, key_count: int, longest: int) -> bool:
        """Whether `expanded_attention` is the faster form, for tokens that see that many keys."""
        return False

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
        """`latent_attention` over every visible position, with the products before and after it.

        Queries are contiguous [T, heads, nope + rope], the unquantised key weight is
        [heads, C, nope], and the result is [T, heads, value]. The tokens' sequences have
        `key_count` visible positions at most.
        """
        nope = key_weight.shape[2]
        absorbed = self.linear_per_head(queries[..., :nope], key_weight)
        mixed = self.latent_attention(
            absorbed, queries[..., nope:], latents, rope_keys, tokens, None, scale
        )
        return self.linear_per_head(mixed, value_weight)

    # Experts

    def route_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best experts, int32 [T, count], and the softmax of their float32 logits."""
        experts = _top(logits, count)
        return experts.int(), logits.gather(1, experts).softmax(-1)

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
        """DeepSeek-V3's router. The bias steers the choice of experts, but never their weights."""
        scores = logits.sigmoid()  # [T, experts]
        biased = (scores + bias).unflatten(1, (groups, -1))
        group_scores = biased.topk(2, dim=-1).values.sum(-1)  # [T, groups]
        kept = torch.zeros_like(group_scores, dtype=torch.bool)
        kept.scatter_(1, _top(group_scores, kept_groups), True)
        experts = _top(biased.masked_fill(~kept[..., None], -inf).flatten(1), count)
        weights = scores.gather(1, experts)
        if normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts.int(), weights * scale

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
    ) -> Tensor:
        """Σⱼ weightsⱼ · downₑ(swigluₑ(x)) with e = chosenⱼ: [T, hidden], as `dtype` or else as x.

        `chosen` is int32 [T, count], and names no expert twice in a row. −1 adds nothing, and nor
        does an expert outside the shard. The float32 terms are summed in float64, so the total
        does not depend on how the experts are divided among ranks.
        """
        x = unquantised(x)
        chosen = within_shard(chosen, shard, gate)
        total = torch.zeros_like(x, dtype=torch.float64, memory_format=torch.contiguous_format)
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, slots = torch.where(chosen == expert)
            inner = _swiglu(x[rows].float(), _dense(gate, expert), _dense(up, expert))
            terms = inner @ _dense(down, expert).T * weights[rows, slots, None]
            total.index_add_(0, rows, terms.double())
        return total.to(dtype or x.dtype)

    # Sampling

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """One int32 token from each row of float32 logits, which may hold −∞.

        After temperature come top-k, then top-p over what is left, then min-p. The best token
        always survives. The draw is the survivor with the highest logit plus Gumbel noise.
        """
        greedy = rows.temperature == 0
        temperature = rows.temperature.where(~greedy, 1)
        scaled = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]
        ranked, order = scaled.sort(dim=-1, descending=True, stable=True)
        rank = torch.arange(logits.shape[1], device=logits.device)
        kept = (rank < rows.top_k[:, None]) | (rows.top_k[:, None] == 0)
        p = ranked.double().masked_fill(~kept, -inf).softmax(-1)
        kept &= (p.cumsum(-1) - p < rows.top_p[:, None]) | (rows.top_p[:, None] == 1)
        kept &= ranked.exp() >= rows.min_p[:, None]
        kept &= ~greedy[:, None]
        kept |= rank == 0
        kept = kept.scatter(1, order, kept)  # from ranked order back to the vocabulary's
        perturbed = scaled + noise.gumbel(rows.noise_keys, logits.shape[1])
        return perturbed.masked_fill(~kept, -inf).argmax(-1).int()

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities of int32 `tokens` [rows]; then the `count` best tokens and theirs."""
        logprobs = logits.log_softmax(-1)
        best = _top(logits, count)
        return (
            logprobs.gather(1, tokens.long()[:, None])[:, 0],
            best.int(),
            logprobs.gather(1, best),
        )


def split_pages(data: Tensor, caches: Sequence[Tensor], pages: int) -> list[Tensor]:
    """The part of `copy_pages`' flat data that belongs to each cache."""
    shapes = [torch.Size([pages, *cache.shape[1:]]) for cache in caches]
    pieces = data.split_with_sizes([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def within_shard(chosen: Tensor, shard: ExpertShard | None, stack: Matrix) -> Tensor:
    """The choices as indices into the stack, with −1 for those that it does not hold."""
    if shard is None:
        return chosen
    indices = chosen - shard.first
    return indices.where((indices >= 0) & (indices < stack.shape[0]), -1)


def _dense(matrix: Matrix, index: int | slice = slice(None)) -> Tensor:
    if matrix.grouped:
        return matrix.grouped.map(lambda part: part[index]).dequantise()
    return fp8.dequantise(
        matrix.data[index], None if matrix.scales is None else matrix.scales[index]
    )


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    shape = norm.weight.shape
    if norm.bias is None:
        return functional.rms_norm(x.float(), shape, norm.weight, norm.eps).to(x.dtype)
    return functional.layer_norm(x.float(), shape, norm.weight, norm.bias, norm.eps).to(x.dtype)


def _swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(x @ gate.T) * (x @ up.T)


def _top(scores: Tensor, count: int) -> Tensor:
    """Indices of the highest scores, best first. Unlike `topk`, a stable sort settles ties."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _query_blocks(
    tokens: TokenMap, window: int | None = None
) -> Iterator[tuple[Tensor, Tensor, range, Tensor]]:
    """Rows [t] of one sequence, its pages, a span of S positions, and who sees which [t, S]."""
    for sequence in tokens.sequences.unique().tolist():
        for rows in torch.where(tokens.sequences == sequence)[0].split(_QUERY_BLOCK):
            positions = tokens.positions[rows]
            start = 0 if window is None else max(int(positions.min()) + 1 - window, 0)
            stop = int(positions.max()) + 1
            distances = positions[:, None] - torch.arange(start, stop, device=rows.device)
            visible = distances >= 0
            if window is not None:
                visible &= distances < window
            yield rows, tokens.page_table[sequence], range(start, stop), visible


def _read(cache: Paged, pages: Tensor, span: range) -> Tensor:
    """A span of a sequence's vectors, as float32 [heads, len(span), width]."""
    first_page, offset = divmod(span.start, cache.page_size)
    last_page = span[-1] // cache.page_size
    pages = pages[first_page : last_page + 1]
    scales = None if cache.scales is None else cache.scales[pages]
    vectors = fp8.dequantise(cache.values[pages], scales).transpose(0, 1).flatten(1, 2)
    return vectors[:, offset : offset + len(span)]
