"""The segments of a step, as tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton_engine.scheduling.plan import Segment
from baton_kernels import SamplingRows

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_ALL_BITS = 2**64 - 1


@dataclass(frozen=True, slots=True)
class Shape:
    """All that the host knows of a step. Two steps of one shape launch the same kernels."""

    tokens: list[int]  # in each replica
    draws: list[int]
    longest: int
    carries: bool  # whether any segment may continue the step before
    rows: list[int] | None = None  # of logits, if the other tokens are only to be cached
    only_samples: bool = False  # no drafts are checked or made, and no step will carry on from it
    padded: bool = False


@dataclass(frozen=True, slots=True)
class Inputs:
    """For T tokens in S segments, of which D draw, from N rows of logits and at most R each."""

    tokens: Tensor  # [T]
    successors: Tensor  # [T], the token after each, where it is known
    segments: Tensor  # [T]
    offsets: Tensor  # [T], from the start of the segment; padding repeats the last
    is_padding: Tensor  # [T]
    starts: Tensor  # [S]
    carried: Tensor  # [S], or −1
    page_table: Tensor  # [S, pages]
    rows: Tensor  # [N], into T
    draw_rows: Tensor  # [D, R], into N; a shorter draw repeats its last
    is_draft: Tensor  # [D, R − 1], whether a draft follows that row
    temperature: Tensor  # [N], like the rest
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor

    @classmethod
    def of(cls, segments: list[Segment], spare_page: int, lengths: list[int] | None = None) -> Self:
        """On the host. `lengths` are given if each segment is a draw with padding past that."""
        ends = accumulate(len(segment.tokens) for segment in segments)
        draws = [(s.draw, end) for s, end in zip(segments, ends, strict=True) if s.draw]
        settings = [draw.sampling for draw, _ in draws for _ in range(draw.drafts + 1)]
        guesses = np.array([draw.drafts for draw, _ in draws], np.int32)[:, None]
        columns = np.arange(guesses.max(initial=0) + 1)
        first_rows = np.cumsum(guesses + 1)[:, None] - guesses - 1
        real = guesses if lengths is None else np.array(lengths)[:, None] - 1

        owners = np.array([i for i, segment in enumerate(segments) for _ in segment.tokens], int)
        offsets = np.array([i for segment in segments for i in range(len(segment.tokens))], int)
        last_offsets = offsets if lengths is None else real[owners, 0]

        width = max((len(segment.pages) for segment in segments), default=0)
        page_table = np.full((len(segments), width), spare_page, np.int32)
        for row, segment in zip(page_table, segments, strict=True):
            row[: len(segment.pages)] = segment.pages

        def tensor(values: object, dtype: type = np.int32) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype))

        return cls(
            tokens=tensor([token for segment in segments for token in segment.tokens]),
            successors=tensor([token for segment in segments for token in _successors(segment)]),
            segments=tensor(owners),
            offsets=tensor(np.minimum(offsets, last_offsets)),
            is_padding=tensor(offsets > last_offsets, np.bool_),
            starts=tensor([segment.start for segment in segments]),
            carried=tensor([-1 if s.carried is None else s.carried for s in segments]),
            page_table=tensor(page_table),
            rows=tensor([row for draw, end in draws for row in range(end - draw.drafts - 1, end)]),
            draw_rows=tensor(first_rows + np.minimum(columns, guesses)),
            is_draft=tensor(columns[:-1] < real, np.bool_),
            temperature=tensor([sampling.temperature for sampling in settings], np.float32),
            top_k=tensor([sampling.top_k for sampling in settings]),
            top_p=tensor([sampling.top_p for sampling in settings], np.float32),
            min_p=tensor([sampling.min_p for sampling in settings], np.float32),
            seeds=tensor([_signed(_mix(sampling.seed)) for sampling in settings], np.int64),
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__slots__]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*map(change, self.tensors))

    def sampling(self, positions: Tensor, rows: Tensor | None = None) -> SamplingRows:
        """How to draw the tokens at `positions`. The noise depends on the seed and that alone."""
        columns = [self.temperature, self.top_k, self.top_p, self.min_p, self.seeds]
        *settings, seeds = columns if rows is None else [column[rows] for column in columns]
        return SamplingRows(*[*settings, seeds + positions.long() * _signed(_GOLDEN_GAMMA)])


def _successors(segment: Segment) -> list[int]:
    known = segment.known_successors
    return known + [0] * (len(segment.tokens) - len(known))


def _mix(seed: int) -> int:
    """SplitMix64's first output, so that neighbouring seeds share no noise."""
    x = (seed + _GOLDEN_GAMMA) & _ALL_BITS
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _ALL_BITS
    return x ^ x >> 31


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
