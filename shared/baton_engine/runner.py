"""Runs the segments of a step on one rank: the forward pass, sampling, then the draft layer."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from baton_core.generation import TokenLogprobs
from baton_engine.batch import Batch
from baton_engine.cache.storage import Cache
from baton_engine.models.decoder import Decoder
from baton_engine.plan import Draw, Outcome, Segment
from baton_engine.sampling import sample, score, steer_
from baton_engine.topology import Topology

_SCORED_ROWS = 256  # the logits of a whole prompt would not fit in memory


@dataclass(slots=True)
class _Drawing:
    """A segment that samples, and where the rows that it samples from lie in the batch."""

    segment: Segment
    draw: Draw
    outcome: Outcome
    rows: range

    @property
    def position(self) -> int:
        """That of the first token drawn."""
        return self.segment.end - self.draw.drafts

    @property
    def drafts(self) -> list[int]:
        return self.segment.tokens[self.position - self.segment.start :]


class Runner:
    """Every rank of a replica gets the same logits, so all agree on the tokens without a word."""

    def __init__(self, model: Decoder, cache: Cache, topology: Topology, draft_steps: int) -> None:
        self.model, self.cache = model, cache
        self._ops, self._context, self._draft_steps = model.ops, topology.context, draft_steps

    def run(self, segments: list[Segment], *, draws: bool) -> list[Outcome]:
        """`draws` says whether any replica samples in this step, since all must then draft."""
        batch = Batch.of(segments, self.cache, self._context)
        states = self.model(self._ids([token for s in segments for token in s.tokens]), batch)

        outcomes, drawings, end = [], [], 0
        for segment in segments:
            first, end = end, end + len(segment.tokens)
            outcome = Outcome(prompt_logprobs=self._score_prompt(segment, states, first))
            outcomes.append(outcome)
            if draw := segment.draw:
                drawings.append(_Drawing(segment, draw, outcome, range(end - draw.drafts - 1, end)))
        if drawings:
            self._verify(drawings, states)

        if self.model.draft_layer:
            successors = [t for pair in zip(segments, outcomes, strict=True) for t in _next(*pair)]
            states = self.model.draft(self._ids(successors), states, batch)
            if draws:
                self._draft(drawings, states)
        return outcomes

    def _score_prompt(self, segment: Segment, states: Tensor, first: int) -> list[TokenLogprobs]:
        if segment.prompt_logprobs is None:
            return []
        scores, successors = [], segment.known_successors
        for offset in range(0, len(successors), _SCORED_ROWS):
            tokens = successors[offset : offset + _SCORED_ROWS]
            logits = self.model.logits(states.narrow(0, first + offset, len(tokens)))
            scores += score(self._ops, logits, tokens, segment.prompt_logprobs)
        return scores

    def _verify(self, drawings: list[_Drawing], states: Tensor) -> None:
        """Sample at every row, and keep the tokens for as long as the drafts guessed them."""
        logits = self.model.logits(self._rows(states, [row for d in drawings for row in d.rows]))
        unsteered = {}
        for drawing, own in zip(
            drawings, logits.split([len(d.rows) for d in drawings]), strict=True
        ):
            if drawing.draw.logprobs is not None:
                unsteered[drawing.rows] = own.clone()
            steer_(own, drawing.draw, drawing.drafts)

        rows = [(d.draw.sampling, d.position + i) for d in drawings for i in range(len(d.rows))]
        sampled = iter(sample(self._ops, logits, rows))
        for drawing in drawings:
            tokens = list(islice(sampled, len(drawing.rows)))
            misses = (i for i, draft in enumerate(drawing.drafts) if draft != tokens[i])
            kept = drawing.outcome.tokens = tokens[: next(misses, drawing.draw.drafts) + 1]
            if drawing.draw.logprobs is not None:
                own = unsteered[drawing.rows][: len(kept)]
                drawing.outcome.logprobs = score(self._ops, own, kept, drawing.draw.logprobs)

    def _draft(self, drawings: list[_Drawing], states: Tensor) -> None:
        """Run the draft layer on its own output. Its rows in the cache are rebuilt next step.

        Drafts are drawn with the noise that the target will use at the same position, so the two
        agree wherever their distributions do, at any temperature.
        """
        states = self._rows(states, [d.rows[len(d.outcome.tokens) - 1] for d in drawings])
        positions = [drawing.position + len(drawing.outcome.tokens) for drawing in drawings]
        for step in range(self._draft_steps):
            chains = [(d, position + step) for d, position in zip(drawings, positions, strict=True)]
            rows = [(drawing.draw.sampling, position) for drawing, position in chains]
            drafts = sample(self._ops, self.model.logits(states), rows)
            for drawing, draft in zip(drawings, drafts, strict=True):
                drawing.outcome.drafts.append(draft)
            if step + 1 < self._draft_steps:
                # The row at position p pairs state p with token p + 1.
                links = [Segment(d.outcome.drafts[-1:], p - 1, d.segment.pages) for d, p in chains]
                batch = Batch.of(links, self.cache, self._context)
                states = self.model.draft(self._ids(drafts), states, batch)

    def _ids(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    def _rows(self, states: Tensor, rows: list[int]) -> Tensor:
        return states.index_select(0, self._ids(rows))


def _next(segment: Segment, outcome: Outcome) -> list[int]:
    """The token after each row. Rows past a rejected draft get a filler; nothing reads them."""
    known = segment.known_successors + outcome.tokens
    return known + [0] * (len(segment.tokens) - len(known))
