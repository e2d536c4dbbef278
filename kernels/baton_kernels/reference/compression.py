"""DeepSeek-V4's attention: entries that each pool a group of tokens, and a window beside them.

RoPE is interleaved here, and turns the last R values of a vector, for a table [positions, R].
"""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels.operands import Compression, Entries, TokenMap
from baton_kernels.reference.cache import CacheOps, read_span
from baton_kernels.reference.rowwise import normalise
from baton_kernels.reference.visibility import query_blocks, selection_mask


class CompressionOps(CacheOps):
    def compress(
        self, compressions: Sequence[Compression], tokens: TokenMap, slots: Tensor, table: Tensor
    ) -> None:
        """Write an entry for each token that ends a group of r. All have the same r and slots.

        The entry is Σₛ softmaxₛ(scoreₛ + bias)·valueₛ, channel by channel, over the group's tokens.
        If groups overlap, those give their second halves, and the group before, if there is one,
        gives its first halves. It is then normalised, and rotated by the group's first position.

        `tokens` addresses the states, in which these tokens are already. Only the states that an
        entry pools are read. Other tokens' slots are spare, so anything may be written to them.
        """
        for each in compressions:
            ratio = len(each.bias)
            rows = torch.where((tokens.positions + 1) % ratio == 0)[0]
            firsts = tokens.positions[rows] + 1 - ratio
            pooled = _pool(each, tokens.page_table[tokens.sequences[rows]], firsts)
            entries = normalise(pooled, each.norm)[:, None]  # [rows, 1, width]
            _rotate_last_(entries, table[firsts])
            widths = [cache.values.shape[3] for cache in each.caches]
            for cache, part in zip(each.caches, entries.split(widths, dim=2), strict=True):
                self.write_cache(cache, slots[rows], part)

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
        """Σₛ pₛ·eₛ, where p = softmax(scale·q·eₛ): [T, heads, width] → the same. May overwrite q.

        Each head of q is first RMS-normalised, with no weight, and rotated by its position.
        The result is rotated back.

        One softmax covers a head's float32 sink logit [heads], which has no value, the last
        `window` recent entries, and the compressed entries that are `selected`, or else visible.
        A selection is as `select_keys` returns it, so it is padded only if too few are visible.
        Nothing before the window of a sequence's earliest token is read.
        """
        angles = table[recent.tokens.positions]
        q = functional.rms_norm(queries.float(), queries.shape[2:], eps=eps)
        _rotate_last_(q, angles)
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        far_blocks = query_blocks(compressed.tokens) if compressed else iter(())
        for rows, pages, span, visible in query_blocks(recent.tokens, window):
            entries = _read_entries(recent, pages, span)  # [S, width]
            if compressed:
                _, pages, span, far_visible = next(far_blocks)
                if selected is not None:
                    far_visible = selection_mask(selected[rows], len(span))
                entries = torch.cat([entries, _read_entries(compressed, pages, span)])
                visible = torch.cat([visible, far_visible], dim=1)
            scores = (q[rows] @ entries.T * scale).masked_fill(~visible[:, None], -inf)
            scores = torch.cat([scores, sinks[:, None].expand(len(rows), -1, 1)], dim=2)
            out[rows] = scores.softmax(2)[:, :, :-1] @ entries
        _rotate_last_(out, angles, backwards=True)
        return out.to(queries.dtype)


def _pool(compression: Compression, page_tables: Tensor, firsts: Tensor) -> Tensor:
    """[groups, width], for the groups that start at `firsts`."""
    ratio = len(compression.bias)
    states = compression.states

    def read(starts: Tensor) -> tuple[Tensor, Tensor]:
        positions = starts[:, None] + torch.arange(ratio, device=starts.device)
        pages = page_tables.gather(1, positions // states.page_size)
        values, scores = states.values[pages, 0, positions % states.page_size].chunk(2, dim=2)
        return values, scores + compression.bias  # each [groups, r, width or 2·width]

    values, scores = read(firsts)
    if compression.overlaps:
        width = values.shape[2] // 2
        earlier_values, earlier_scores = read((firsts - ratio).clamp(min=0))
        earlier_scores = earlier_scores.masked_fill(firsts[:, None, None] == 0, -inf)
        values = torch.cat([earlier_values[..., :width], values[..., width:]], dim=1)
        scores = torch.cat([earlier_scores[..., :width], scores[..., width:]], dim=1)
    return (scores.softmax(1) * values).sum(1)


def _read_entries(entries: Entries, pages: Tensor, span: range) -> Tensor:
    parts = [read_span(cache, pages, span)[0] for cache in (entries.plain, entries.rotated)]
    return torch.cat(parts, dim=1)


def _rotate_last_(x: Tensor, angles: Tensor, *, backwards: bool = False) -> None:
    """x is float32 [T, heads, width], and the angles are rows [T, R] of a table."""
    cos, sin = angles[:, None].chunk(2, dim=2)
    sin = -sin if backwards else sin
    even, odd = x[..., -angles.shape[1] :].unflatten(2, (-1, 2)).unbind(3)
    rotated_even = even * cos - odd * sin
    odd[:] = odd * cos + even * sin
    even[:] = rotated_even
