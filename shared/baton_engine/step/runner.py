"""Launches a replica's segments on one rank, and later reads back what came of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from math import isfinite

import torch
from torch import Tensor

from baton_core.generation import TokenLogprobs
from baton_engine.distributed.devices import CPU, Marker, download, upload
from baton_engine.scheduling.plan import Draw, Outcome, Plan, Segment
from baton_engine.step.graphs import FixedStep
from baton_engine.step.inputs import Inputs, Shape
from baton_engine.step.passes import Drawn, Forward, Passes, row_sums
from baton_engine.step.steering import Steering

_SCORED_ROWS = 256  # the logits of a whole prompt would not fit in memory

# The fields of `TokenLogprobs` for several rows, on their way to the host.
_Scores = list[Tensor]


@dataclass(slots=True)
class _Prompt:
    """What is on its way to the host of a segment's rows that draw nothing."""

    scores: list[_Scores] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)  # of their states and logits


@dataclass(slots=True)
class _Drawing:
    segment: int
    draw: Draw
    rows: slice  # of the logits
    unsteered: Tensor | None = None
    scores: _Scores | None = None


class Runner:
    def __init__(self, passes: Passes, fixed_steps: list[FixedStep]) -> None:
        """`fixed_steps` are in rising order of size. Any other step runs as it is."""
        self.passes, self._fixed_steps = passes, fixed_steps
        self._ops, self._device = passes.model.ops, passes.model.ops.device
        self._steerings: list[Steering] = []  # for each draw of the latest step

    def start(self, plan: Plan, segments: list[Segment]) -> Callable[[], list[Outcome]]:
        """Only the function returned waits for the device."""
        if not plan.computes:
            self._steerings = []
            return list  # of no outcomes
        if fixed := next((step for step in self._fixed_steps if step.fits(plan)), None):
            forward, draw = fixed.forward(segments), fixed.draw
        else:
            forward, draw = self._forward(plan, segments)
        first_rows = accumulate((len(segment.tokens) for segment in segments), initial=0)
        prompts = [self._read_prompt(forward, segment, next(first_rows)) for segment in segments]
        logit_sums = download(row_sums(forward.logits))  # before steering adds −∞
        drawings = _drawings(segments, fixed.width if fixed else None)
        self._steerings = [self._steering_for(drawing.draw) for drawing in drawings]
        for drawing, steering in zip(drawings, self._steerings, strict=True):
            logits, tokens = forward.logits[drawing.rows], segments[drawing.segment].tokens
            if drawing.draw.logprobs is not None:
                drawing.unsteered = logits.clone()
            drafts = tokens[len(tokens) - drawing.draw.drafts :]
            steering.apply_(logits, forward.positions[drawing.rows], drawing.draw, drafts)
        drawn = draw()
        for drawing in drawings:
            if drawing.unsteered is not None:
                sampled = drawn.sampled[drawing.rows]
                drawing.scores = self._score(drawing.unsteered, sampled, drawing.draw.logprobs or 0)
        drawn = Drawn(*map(download, (drawn.sampled, drawn.accepted, drawn.drafts)))
        done = Marker(self._device)

        def finish() -> list[Outcome]:
            done.wait()
            return _outcomes(prompts, drawings, drawn, logit_sums.tolist())

        return finish

    def _forward(self, plan: Plan, segments: list[Segment]) -> tuple[Forward, Callable[[], Drawn]]:
        parts = [replica.segments for replica in plan.replicas]
        tokens = [sum(len(s.tokens) for s in part) for part in parts]
        rows = [sum(s.draw.drafts + 1 for s in part if s.draw) for part in parts]
        scored = any(s.prompt_logprobs is not None for part in parts for s in part)
        draws = [sum(s.draw is not None for s in part) for part in parts]
        drafting = self.passes.model.draft_layer is not None
        shape = Shape(
            tokens=tokens,
            draws=draws,
            longest=max((segment.end for segment in segments), default=0),
            carries=any(segment.carried is not None for segment in segments),
            rows=None if rows == tokens or scored or drafting else rows,
            only_samples=rows == draws and not (drafting or plan.runs_ahead),
        )
        inputs = Inputs.of(segments, self.passes.cache.spare_page)
        if self._device != CPU:
            inputs = inputs.map(lambda tensor: upload(tensor, self._device))
        forward = self.passes.forward(inputs, shape)
        return forward, lambda: self.passes.draw(inputs, shape, forward)

    def _steering_for(self, draw: Draw) -> Steering:
        if draw.previous is None:
            return Steering(draw, self._device)
        return self._steerings[draw.previous]

    def _read_prompt(self, forward: Forward, segment: Segment, first_row: int) -> _Prompt:
        prompt, successors = _Prompt(), segment.known_successors
        if successors and forward.state_sums is not None:
            prompt.sums.append(download(forward.state_sums.narrow(0, first_row, len(successors))))
        if segment.prompt_logprobs is None:
            return prompt
        for offset in range(0, len(successors), _SCORED_ROWS):
            tokens = torch.tensor(successors[offset : offset + _SCORED_ROWS], dtype=torch.int32)
            states = forward.states.narrow(0, first_row + offset, len(tokens))
            logits = self.passes.model.logits(states)
            tokens = upload(tokens, self._device)
            scores = self._score(logits, tokens, segment.prompt_logprobs)
            prompt.sums.append(download(row_sums(logits)))
            prompt.scores.append([*scores, download(_ranks_(logits, tokens))])
        return prompt

    def _score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> _Scores:
        return [download(column) for column in self._ops.logprobs(logits, tokens, alternatives)]


def _ranks_(logits: Tensor, tokens: Tensor) -> Tensor:
    """Overwrites the logits, since a second tensor of their size costs more than counting."""
    own = logits.gather(1, tokens.long()[:, None])
    return 1 + logits.gt_(own).sum(1).int()


def _drawings(segments: list[Segment], padded_rows: int | None) -> list[_Drawing]:
    drawings, first = [], 0
    for index, segment in enumerate(segments):
        if draw := segment.draw:
            drawings.append(_Drawing(index, draw, slice(first, first + draw.drafts + 1)))
            first += padded_rows or draw.drafts + 1
    return drawings


def _outcomes(
    prompts: list[_Prompt], drawings: list[_Drawing], drawn: Drawn, logit_sums: list[float]
) -> list[Outcome]:
    outcomes = [
        Outcome(
            prompt_logprobs=[entry for scores in prompt.scores for entry in _entries(scores)],
            is_finite=all(sums.isfinite().all() for sums in prompt.sums),
        )
        for prompt in prompts
    ]
    sampled, accepted, drafts = (
        drawn.sampled.tolist(),
        drawn.accepted.tolist(),
        drawn.drafts.tolist(),
    )
    for index, drawing in enumerate(drawings):
        outcome, kept = outcomes[drawing.segment], accepted[index] + 1
        outcome.tokens, outcome.drafts = sampled[drawing.rows][:kept], drafts[index]
        outcome.is_finite &= isfinite(sum(logit_sums[drawing.rows]))
        if drawing.scores:
            outcome.logprobs = _entries(drawing.scores)[:kept]
    return outcomes


def _entries(scores: _Scores) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(*row) for row in zip(*(column.tolist() for column in scores), strict=True)
    ]
