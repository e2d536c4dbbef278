"""The two halves of a step, from tensors to tensors. Neither reads a value on the host.

Every rank of a replica gets the same logits, so all agree on the tokens without a word.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton_engine.cache.storage import KVCache
from baton_engine.distributed.topology import Topology
from baton_engine.models.batch import Batch
from baton_engine.models.decoder import Decoder
from baton_engine.step.inputs import Inputs, Shape
from baton_engine.step.replays import Replays
from baton_kernels import TokenMap


@dataclass(frozen=True, slots=True)
class Forward:
    batch: Batch
    tokens: Tensor  # [T]
    states: Tensor  # [T, hidden], or only [N, hidden] if the shape has `rows`
    logits: Tensor  # [N, vocabulary]
    positions: Tensor  # [N], of the token that each row of logits predicts
    state_sums: Tensor | None  # [T], if some tokens have no logits in which a NaN would show


@dataclass(frozen=True, slots=True)
class Drawn:
    sampled: Tensor  # [N]
    accepted: Tensor  # [D], how many drafts
    drafts: Tensor  # [D, draft steps], for the next step


class Passes:
    def __init__(
        self, model: Decoder, cache: KVCache, topology: Topology, draft_steps: int, most_draws: int
    ) -> None:
        self.model, self.cache, self.topology = model, cache, topology
        self._ops, self._draft_steps = model.ops, draft_steps
        self._run = Replays(model) if model.ops.replays and topology.world.size == 1 else model
        # What each draw leaves for the next step: a position, the token there, and its drafts.
        self._carry = torch.zeros(
            most_draws, 2 + self._draft_steps, dtype=torch.int32, device=model.ops.device
        )

    def forward(self, inputs: Inputs, shape: Shape) -> Forward:
        tokens, batch = self._batch(inputs, shape)
        rows = inputs.rows
        positions = batch.positions[rows]
        if shape.rows is None:
            states = self._run(tokens, batch)
            logits = self.model.logits(states[rows])
            state_sums = row_sums(states) if len(rows) < len(tokens) else None
        else:
            hidden = self.model.cache_tokens(tokens, batch)
            where = TokenMap(positions, inputs.segments[rows], inputs.page_table)
            few = Batch.of(where, self.cache, self.topology, shape.longest, shape.rows)
            states = self.model.states_at(rows, few, hidden, batch)
            logits = self.model.logits(states)
            state_sums = batch.collect(row_sums(hidden))
        return Forward(batch, tokens, states, logits, positions + 1, state_sums)

    def draw(self, inputs: Inputs, shape: Shape, forward: Forward) -> Drawn:
        """Sample at every row. A draft is accepted while it is the token sampled before it."""
        positions = forward.positions
        sampled = self._ops.sample(forward.logits, inputs.sampling(positions))
        if shape.only_samples:
            return Drawn(sampled, torch.zeros_like(sampled), self._carry[: len(sampled), 2:])
        before, after = inputs.draw_rows[:, :-1], inputs.draw_rows[:, 1:]
        right = inputs.is_draft & (forward.tokens[inputs.rows[after]] == sampled[before])
        accepted = right.cumprod(1).sum(1)
        last = inputs.draw_rows[:, 0] + accepted
        columns = [positions[last], sampled[last]]

        if self.model.draft_layer:
            # Rows past a rejected draft get nonsense, which the next step overwrites unread.
            successors = inputs.successors.index_put([inputs.rows], sampled)
            states = self.model.draft(successors, forward.states, forward.batch)
            if not any(shape.draws):
                return Drawn(sampled, accepted, self._carry[:0, 2:])
            columns += self._chain(inputs, shape, states[inputs.rows[last]], positions[last], last)
        carry = self._carry[: len(last)].copy_(torch.stack(columns, dim=1))
        return Drawn(sampled, accepted, carry[:, 2:].clone())

    def _batch(self, inputs: Inputs, shape: Shape) -> tuple[Tensor, Batch]:
        """The step's tokens and their places, with what the step before has supplied."""
        tokens, starts = inputs.tokens, inputs.starts[inputs.segments]
        if shape.carries:
            source = inputs.carried[inputs.segments]
            column = 1 + inputs.offsets.clamp(max=self._draft_steps)
            tokens = torch.where(source < 0, tokens, self._carry[source, column])
            starts = torch.where(source < 0, starts, self._carry[source, 0])
        where = TokenMap(starts + inputs.offsets, inputs.segments, inputs.page_table)
        batch = Batch.of(where, self.cache, self.topology, shape.longest, shape.tokens)
        if shape.padded:
            spare_slot = self.cache.spare_page * self.cache.page_size
            batch.slots.masked_fill_(inputs.is_padding, spare_slot)
        return tokens, batch

    def _chain(
        self, inputs: Inputs, shape: Shape, states: Tensor, positions: Tensor, rows: Tensor
    ) -> list[Tensor]:
        """Run the draft layer on its own output, from the sampled tokens at `positions`.

        A draft is drawn with the noise that the model will use at its position, so the two agree
        wherever their distributions do, at any temperature.
        """
        segments, drafts = inputs.segments[inputs.rows[rows]], list[Tensor]()
        for step in range(self._draft_steps):
            if drafts:  # the row at position p pairs state p with token p + 1
                where = TokenMap(positions + step - 1, segments, inputs.page_table)
                batch = Batch.of(
                    where, self.cache, self.topology, shape.longest + step, shape.draws
                )
                states = self.model.draft(drafts[-1], states, batch)
            sampling = inputs.sampling(positions + step + 1, rows)
            drafts.append(self._ops.sample(self.model.logits(states), sampling))
        return drafts


def row_sums(x: Tensor) -> Tensor:
    """One pass that shows which rows hold NaN or infinity, since either carries into the sum."""
    return x.sum(1, dtype=torch.float32)
