"""The two halves of a step, from tensors to tensors. Neither reads a value on the host.

Every rank of a replica gets the same logits, so all sample the same tokens with no exchange.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton_engine.models.batch import Batch, BatchSize
from baton_engine.models.decoder import Decoder
from baton_engine.speculation.proposer import Proposer, Verified
from baton_engine.step.inputs import Forward, StepInputs, StepShape
from baton_engine.step.replays import Replays
from baton_engine.step.requests import RequestTable


@dataclass(frozen=True, slots=True)
class SampleOutput:
    sampled: Tensor  # [N]
    accepted: Tensor  # [D], how many drafts
    drafts: Tensor  # [D, any], for the next step


class Passes:
    def __init__(self, model: Decoder, requests: RequestTable, proposer: Proposer) -> None:
        self.model = model
        self.requests = requests
        self.proposer = proposer
        can_replay = model.ops.replays and requests.topology.world.size == 1
        self._run_model = Replays(model) if can_replay else model

    def forward(self, inputs: StepInputs, shape: StepShape) -> Forward:
        tokens, batch = self._batch(inputs, shape)
        rows = inputs.logit_rows
        positions = batch.positions.index_select(0, rows)
        requests = inputs.logit_requests
        if shape.logit_rows is None:
            states = self._run_model(tokens, batch)
            logits = self.model.logits(states.index_select(0, rows))
            may_hold_prompts = shape.padded or len(rows) < len(tokens)
            state_sums = row_sums(states) if may_hold_prompts else None
        else:
            hidden = self.model.write_kv(tokens, batch)
            size = BatchSize(shape.logit_rows, len(inputs.sample_rows), shape.longest)
            sampled_batch = self.requests.batch(positions, inputs.requests[rows], size)
            states = self.model.finish_rows(hidden, batch, rows, sampled_batch)
            logits = self.model.logits(states)
            state_sums = batch.gather(row_sums(hidden))
        sampled_tokens = tokens.index_select(0, rows)
        return Forward(batch, states, state_sums, logits, sampled_tokens, requests, positions + 1)

    def sample(self, inputs: StepInputs, shape: StepShape, forward: Forward) -> SampleOutput:
        """Sample at every row. A draft is accepted while it is the token sampled before it."""
        sampling = self.requests.sampling(forward.requests).at(forward.positions)
        sampled = self.model.ops.sample(forward.logits, sampling)
        if shape.is_plain:
            return SampleOutput(sampled, torch.zeros_like(sampled), sampled[:, None][:, :0])
        before = inputs.sample_rows[:, :-1]
        after = inputs.sample_rows[:, 1:]
        is_right = inputs.is_draft & (forward.tokens[after] == sampled[before])
        accepted = is_right.cumprod(1).sum(1)
        last_rows = inputs.sample_rows[:, 0] + accepted
        requests = forward.requests[last_rows]
        positions = forward.positions[last_rows]

        verified = Verified(inputs, shape, forward, sampled, last_rows, requests, positions)
        drafts = self.proposer.propose_on_device(verified)
        carry = torch.stack([positions, sampled[last_rows], *drafts], dim=1)
        if len(carry):
            self.requests.carry[requests] = carry
        return SampleOutput(sampled, accepted, carry[:, 2:])

    def _batch(self, inputs: StepInputs, shape: StepShape) -> tuple[Tensor, Batch]:
        """The step's tokens and their places, with what the step before has supplied."""
        tokens = inputs.tokens
        starts = inputs.starts
        if shape.carries:
            carry = self.requests.carry.index_select(0, inputs.requests)
            carried_tokens = carry.gather(1, inputs.carry_columns)[:, 0]
            tokens = torch.where(inputs.is_carried, carried_tokens, tokens)
            starts = torch.where(inputs.is_carried, carry[:, 0], starts)
        size = BatchSize(shape.tokens, shape.segments, shape.longest, shape.padded, shape.keys)
        batch = self.requests.batch(starts + inputs.offsets, inputs.requests, size)
        if shape.padded:
            for group, slots in batch.slots.items():
                slots.masked_fill_(inputs.is_padding, batch.cache.spare_slot(group))
        return tokens, batch


def row_sums(x: Tensor) -> Tensor:
    """One pass that shows which rows hold NaN or infinity, since either carries into the sum."""
    return x.flatten(1).sum(1, dtype=torch.float32)
