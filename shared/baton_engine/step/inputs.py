"""The segments of a step as tensors, and what the forward pass makes of them."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from baton_engine.distributed.devices import CPU, upload
from baton_engine.models.batch import Batch
from baton_engine.scheduling.plan import Segment, StepPlan
from baton_engine.step.packing import pack, unpack


@dataclass(frozen=True, slots=True)
class StepShape:
    """All that the host knows of a step. Two steps of one shape launch the same kernels."""

    tokens: list[int]  # in each replica
    samples: list[int]  # segments that sample, in each replica
    segments: int  # in this replica, like the next two
    longest: int
    carries: bool  # whether any segment may continue the step before
    logit_rows: list[int] | None = None  # in each replica, if other tokens are only to be cached
    is_plain: bool = False  # no drafts are checked or made, and no step will carry on from it
    padded: bool = False
    keys: int | None = None  # the positions that this replica's segments see in all

    @classmethod
    def of(cls, plan: StepPlan, segments: list[Segment], *, has_draft_layer: bool) -> Self:
        replicas = [replica.segments for replica in plan.replicas]
        sampling = [[each for each in own if each.next_token is None] for own in replicas]
        tokens = [sum(len(each.tokens) for each in own) for own in replicas]
        samples = [len(own) for own in sampling]
        logit_rows = [len(own) + sum(each.drafts for each in own) for own in sampling]
        scores_prompt = any(each.prompt_logprobs is not None for own in replicas for each in own)
        needs_all_states = logit_rows == tokens or scores_prompt or has_draft_layer
        return cls(
            tokens=tokens,
            samples=samples,
            segments=len(segments),
            longest=max((segment.end for segment in segments), default=0),
            keys=sum(segment.end for segment in segments),
            carries=any(segment.is_carried for segment in segments),
            logit_rows=None if needs_all_states else logit_rows,
            is_plain=logit_rows == samples and not (has_draft_layer or plan.overlaps),
        )


@dataclass(frozen=True, slots=True)
class Padding:
    """The fixed shape of a replica's step. Each segment takes whole rows of `width` tokens."""

    rows: int
    width: int  # of a decode step with all its drafts
    samples: int  # the most segments that may sample
    spare_row: int  # of the request table, for whatever is only there to fill the shape

    def rows_for(self, segment: Segment) -> int:
        return -(-len(segment.tokens) // self.width)


@dataclass(frozen=True, slots=True)
class StepInputs:
    """For T tokens. D segments sample, from N rows of logits in all and at most R each."""

    tokens: Tensor  # [T]
    requests: Tensor  # [T], rows of the request table
    starts: Tensor  # [T], of each token's segment
    offsets: Tensor  # [T], from there; padding repeats the last
    is_padding: Tensor  # [T]
    is_carried: Tensor  # [T], if so the request's carry holds the token and the start
    carry_columns: Tensor  # [T, 1], where in that carry the token is
    successors: Tensor  # [T], the token after each, where it is known
    successor_rows: Tensor  # [T], into `successors` followed by the N sampled tokens
    logit_rows: Tensor  # [N], into T
    logit_requests: Tensor  # [N]
    sample_rows: Tensor  # [D, R], into N; a segment with fewer repeats its last
    is_draft: Tensor  # [D, R − 1], whether a draft follows that row

    @classmethod
    def of(cls, segments: list[Segment], padding: Padding | None = None) -> Self:
        """On the host."""
        if padding and sum(map(padding.rows_for, segments)) < padding.rows:
            segments = [*segments, Segment(padding.spare_row, [0], 0, next_token=0)]
        outlines = tuple(
            (each.request_row, len(each.tokens), each.drafts, each.samples, each.is_carried)
            for each in segments
        )
        arranged = _arrange(outlines, padding)
        tokens = np.zeros(len(arranged.owners), np.int32)
        given = chain.from_iterable([segment.tokens for segment in segments])
        tokens[arranged.is_token] = np.fromiter(given, np.int32)
        starts = _integers([segment.start for segment in segments])[arranged.owners]
        successors = np.zeros(len(tokens), np.int32)
        successors[:-1] = tokens[1:]
        successors[arranged.last_tokens] = [segment.next_token or 0 for segment in segments]
        return cls(
            tokens=torch.from_numpy(tokens),
            starts=torch.from_numpy(starts),
            successors=torch.from_numpy(successors),
            **arranged.fields,
        )

    def packed(self) -> Tensor:
        return pack(self._tensors)

    def viewing(self, packed: Tensor) -> "StepInputs":
        """Inputs of the same shape, as views of what `packed` holds now or later."""
        return StepInputs(*unpack(packed, self._tensors))

    def to(self, device: torch.device) -> "StepInputs":
        return self if device == CPU else self.viewing(upload(self.packed(), device))

    @property
    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__slots__]


@dataclass(frozen=True, slots=True)
class Forward:
    batch: Batch
    states: Tensor  # [T, ...], or only [N, ...] if the shape has `logit_rows`
    state_sums: Tensor | None  # [T], if some tokens have no logits in which a NaN would show
    logits: Tensor  # [N, vocabulary]
    # For each row of logits.
    tokens: Tensor  # the token that gave it
    requests: Tensor
    positions: Tensor  # of the token that it predicts


class _Arrangement(NamedTuple):
    fields: dict[str, Tensor]  # of `StepInputs`; steps share them, so none may be written
    owners: np.ndarray  # [T], each token's segment
    is_token: np.ndarray  # [T], and not padding
    last_tokens: np.ndarray  # into T, for each segment


@lru_cache(maxsize=2)
def _arrange(
    outlines: tuple[tuple[int, int, int, bool, bool], ...], padding: Padding | None
) -> _Arrangement:
    """All that depends on neither tokens nor positions, and so recurs in most decode steps."""
    rows, lengths, drafts, samples, carried = np.array(outlines, np.int32).reshape(-1, 5).T
    widths = lengths
    if padding:
        widths = lengths + -lengths % padding.width
        widths[-1] += padding.rows * padding.width - widths.sum()  # the filler takes the rest
    firsts = np.cumsum(widths) - widths
    owners = np.repeat(np.arange(len(outlines)), widths)
    offsets = np.arange(len(owners)) - firsts[owners]
    last_offsets = lengths[owners] - 1
    is_padding = offsets > last_offsets
    offsets = np.minimum(offsets, last_offsets)
    requests = rows[owners]
    is_carried = carried[owners] > 0

    ends = firsts + lengths
    counts = drafts[samples > 0] + 1
    first_rows = np.cumsum(counts) - counts
    skipped = ends[samples > 0] - counts - first_rows  # tokens so far that need no logits
    logit_rows = np.arange(counts.sum()) + np.repeat(skipped, counts)
    logit_requests = requests[logit_rows]
    successor_rows = np.arange(len(owners))
    successor_rows[logit_rows] = len(owners) + np.arange(len(logit_rows))

    if padding:  # the spare request takes the other samples, from the last token's logits
        all_rows = padding.samples * padding.width
        logit_rows = _filled(logit_rows, all_rows, len(owners) - 1)
        logit_requests = _filled(logit_requests, all_rows, padding.spare_row)
        first_rows = _filled(first_rows, padding.samples, all_rows - 1)
        counts = _filled(counts, padding.samples, 1)
    columns = np.arange(padding.width if padding else counts.max(initial=1))
    last_columns = counts[:, None] - 1

    fields = {
        "requests": _int32(requests),
        "offsets": _int32(offsets),
        "is_padding": torch.from_numpy(is_padding),
        "is_carried": torch.from_numpy(is_carried),
        "carry_columns": _index((is_carried * (1 + offsets))[:, None]),
        "successor_rows": _index(successor_rows),
        "logit_rows": _index(logit_rows),
        "logit_requests": _index(logit_requests),
        "sample_rows": _index(first_rows[:, None] + np.minimum(columns, last_columns)),
        "is_draft": torch.from_numpy(columns[:-1] < last_columns),
    }
    return _Arrangement(fields, owners, ~is_padding, ends - 1)


def _integers(values: list[int]) -> np.ndarray:
    return np.fromiter(values, np.int32, len(values))


def _filled(array: np.ndarray, length: int, value: int) -> np.ndarray:
    return np.concatenate([array, np.full(length - len(array), value)])


def _int32(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32, copy=False))


def _index(array: np.ndarray) -> Tensor:
    """torch indexes with int64, and would launch a kernel to convert any other type."""
    return torch.from_numpy(array.astype(np.int64, copy=False))
