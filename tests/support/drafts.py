"""A draft layer's faults change no output, so tests look at its logits."""

from dataclasses import dataclass
from unittest.mock import patch

import torch


@dataclass
class Chain:
    seed: int  # which request
    known: int  # how many tokens the request had
    drafts: list[int]
    logits: torch.Tensor


def record_drafts(worker):
    """A list that gains a `Chain` whenever the worker drafts for a request."""
    chains = []
    for rank in worker.ranks:
        if rank.topology.replica.rank == 0:
            rank.runner._draft = _recording(rank.runner, rank.runner._draft, chains)
    return chains


def _recording(runner, draft, chains):
    def record(drawings, states):
        steps, logits = [], runner.model.logits
        with patch.object(runner.model, "logits", lambda x: steps.append(logits(x)) or steps[-1]):
            draft(drawings, states)
        for drawing, own in zip(drawings, torch.stack(steps, dim=1), strict=True):
            known = drawing.position + len(drawing.outcome.tokens)
            chains.append(Chain(drawing.draw.sampling.seed, known, drawing.outcome.drafts, own))

    return record


def draft_error(oracle, chains, request, reply):
    """The worst error in the request's first, middle and last chain of draft logits."""
    tokens = request.prompt + reply.tokens
    own = [c for c in chains if c.seed == request.sampling.seed and c.known <= len(tokens)]
    errors = [
        (chain.logits - oracle.draft_logits(tokens[: chain.known], chain.drafts)).abs().max()
        for chain in (own[0], own[len(own) // 2], own[-1])
    ]
    return float(torch.stack(errors).max())
