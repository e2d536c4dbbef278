"""Attention over every position, a window or a selection, and the indexer that selects."""

from math import inf

import torch
from torch import Tensor

from baton_kernels.operands import Matrix, Paged, TokenMap
from baton_kernels.reference.cache import read_span
from baton_kernels.reference.products import ProductOps
from baton_kernels.reference.ranking import top
from baton_kernels.reference.visibility import query_blocks, selection_mask


class AttentionOps(ProductOps):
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
        for rows, pages, span, visible in query_blocks(tokens, window):
            k = read_span(keys, pages, span)  # [G, S, D]
            v = read_span(values, pages, span)
            q = queries[rows].float().unflatten(1, (len(k), -1))  # [t, G, heads/G, D]
            scores = torch.einsum("tghd,gsd->tghs", q, k) * scale
            p = scores.masked_fill(~visible[:, None, None], -inf).softmax(-1)
            out[rows] = torch.einsum("tghs,gsd->tghd", p, v).flatten(1, 2)
        return out

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
    ) -> Tensor:
        """The `count` visible entries s with the highest Σₕ wₕ·ReLU(qₕ·kₛ), for each token.

        Queries are [T, heads, width], float32 weights [T, heads], and keys have one head. The
        result is int32 [T, count], ascending, then padded with −1. A token may see no entry.
        """
        out = queries.new_full((len(queries), count), -1, dtype=torch.int32)
        for rows, pages, span, visible in query_blocks(tokens):
            k = read_span(keys, pages, span)[0]  # [S, D]
            scores = torch.einsum(
                "th,ths->ts", head_weights[rows], (queries[rows].float() @ k.T).relu()
            )
            best = top(scores.masked_fill(~visible, -inf), count).sort(-1).values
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
        for rows, pages, span, visible in query_blocks(tokens):
            c = read_span(latents, pages, span)[0]  # [S, C]
            k = read_span(rope_keys, pages, span)[0]
            if selected is not None:
                visible = selection_mask(selected[rows], len(span))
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
