"""The segments of a step as tensors, and what the forward pass makes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.scheduling.plan import Segment, StepPlan

CARRIED = -1  # in place of a start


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
            carries=any(segment.is_carried for segment in segments),
            logit_rows=None if needs_all_states else logit_rows,
            is_plain=logit_rows == samples and not (has_draft_layer or plan.overlaps),
        )


@dataclass(frozen=True, slots=True)
class StepInputs:
    """For T tokens. D segments sample, from N rows of logits in all and at most R each."""

    tokens: Tensor  # [T]
    successors: Tensor  # [T], the token after each, where it is known
    requests: Tensor  # [T], rows of the request table
    starts: Tensor  # [T], of each token's segment, or `CARRIED`
    offsets: Tensor  # [T], from there; padding repeats the last
    is_padding: Tensor  # [T]
    logit_rows: Tensor  # [N], into T
    sample_rows: Tensor  # [D, R], into N; a segment with fewer repeats its last
    is_draft: Tensor  # [D, R − 1], whether a draft follows that row

    @classmethod
    def of(cls, segments: list[Segment], width: int | None = None) -> Self:
        """On the host. With a `width`, each segment is a decode step, and is padded to that."""
        lengths = _integers([len(segment.tokens) for segment in segments])
        widths = lengths if width is None else np.full_like(lengths, width)
        ends = np.cumsum(widths)
        owners = np.repeat(np.arange(len(segments)), widths)
        offsets = np.arange(len(owners)) - (ends - widths)[owners]
        last_offsets = lengths[owners] - 1
        is_padding = offsets > last_offsets

        tokens = np.zeros(len(owners), np.int32)
        given = chain.from_iterable([segment.tokens for segment in segments])
        tokens[~is_padding] = np.fromiter(given, np.int32)
        successors = np.empty_like(tokens)
        successors[:-1] = tokens[1:]
        successors[ends - 1] = _integers([segment.next_token or 0 for segment in segments])
        requests = _integers([segment.request_row for segment in segments])
        starts = _integers([CARRIED if each.is_carried else each.start for each in segments])

        samples = np.array([segment.next_token is None for segment in segments], np.bool_)
        drafts = _integers([segment.drafts for segment in segments])[samples]
        counts = drafts + 1 if width is None else widths
        first_rows = np.cumsum(counts) - counts
        skipped = ends[samples] - counts - first_rows  # tokens so far that need no logits
        columns = np.arange(counts.max(initial=1))

        return cls(
            tokens=_tensor(tokens),
            successors=_tensor(successors),
            requests=_tensor(requests[owners]),
            starts=_tensor(starts[owners]),
            offsets=_tensor(np.minimum(offsets, last_offsets)),
            is_padding=torch.from_numpy(is_padding),
            logit_rows=_tensor(np.arange(counts.sum()) + np.repeat(skipped, counts)),
            sample_rows=_tensor(first_rows[:, None] + np.minimum(columns, counts[:, None] - 1)),
            is_draft=torch.from_numpy(columns[:-1] < drafts[:, None]),
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__slots__]

    def map(self, change: Callable[[Tensor], Tensor]) -> "StepInputs":
        return StepInputs(*map(change, self.tensors))


@dataclass(frozen=True, slots=True)
class Forward:
    batch: Batch
    states: Tensor  # [T, hidden], or only [N, hidden] if the shape has `logit_rows`
    state_sums: Tensor | None  # [T], if some tokens have no logits in which a NaN would show
    logits: Tensor  # [N, vocabulary]
    # For each row of logits.
    tokens: Tensor  # the token that gave it
    requests: Tensor
    positions: Tensor  # of the token that it predicts


def _integers(values: list[int]) -> np.ndarray:
    return np.fromiter(values, np.int32, len(values))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32, copy=False))
