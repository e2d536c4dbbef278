"""Drafting with the model's own multi-token-prediction layer, which SGLang calls EAGLE or NEXTN."""

from dataclasses import replace

import torch
from torch import Tensor

from baton_engine.models.batch import BatchSize
from baton_engine.speculation.proposer import Proposer, Verified


class MtpProposer(Proposer):
    def propose_on_device(self, step: Verified) -> list[Tensor]:
        inputs = step.inputs
        forward = step.forward
        # The layer has a KV cache of its own, so it runs on every token. Rows past a rejected
        # draft get nonsense, which the next step overwrites unread.
        successors = torch.cat([inputs.successors, step.sampled])[inputs.successor_rows]
        # This may be another CUDA graph than the model's, so it derives its own tensors.
        batch = replace(forward.batch)
        states = self.model.draft(successors, forward.states, batch)
        if not any(step.shape.samples):
            return []
        last_tokens = inputs.logit_rows[step.last_rows]
        shared = batch.shared_rows(last_tokens)
        return self.draft_chain(step, states[last_tokens], step.requests.int(), shared)

    def draft_chain(
        self, step: Verified, states: Tensor, requests: Tensor, shared: dict[str, Tensor]
    ) -> list[Tensor]:
        """Run the layer on its own output, starting from each request's last sampled token.

        A draft is sampled with the noise that the model will use at its position, so the two agree
        wherever their distributions do, at any temperature. `shared` is what the layer's first run
        left for the later ones.
        """
        shape = step.shape
        sampling = self.requests.sampling(requests)
        positions = [step.positions, *(step.positions + n for n in range(1, self.drafts + 1))]
        drafts: list[Tensor] = []
        for index in range(self.drafts):
            if drafts:  # the row at position p pairs state p with token p + 1
                size = BatchSize(shape.samples, len(requests), shape.longest + index, shape.padded)
                batch = self.requests.batch(positions[index - 1], requests, size)
                batch.shared.update(shared)
                states = self.model.draft(drafts[-1], states, batch)
            rows = sampling.at(positions[index + 1])
            drafts.append(self.model.ops.sample(self.model.draft_logits(states), rows))
        return drafts
