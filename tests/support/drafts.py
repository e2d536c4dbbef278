"""A draft layer's faults change no output, so tests look at its logits."""

from dataclasses import dataclass
from unittest.mock import patch

import torch

from baton_engine.distributed.devices import CPU
from baton_engine.step.requests import SamplingParams


@dataclass
class Chain:
    seed: int  # which request, as the device sees it
    known: int  # how many tokens the request had
    drafts: list[int]
    logits: torch.Tensor


def record_drafts(worker):
    """A list that gains a `Chain` whenever the worker's draft layer drafts for a request."""
    chains = []
    for rank in worker.ranks:
        if rank.topology.replica.rank == 0 and rank.model.draft_layer:
            proposer = rank.runner.passes.proposer
            proposer.draft_chain = _recording(proposer, chains)
    return chains


def _recording(proposer, chains):
    model, draft_chain = proposer.model, proposer.draft_chain

    def record(step, states, requests, shared):
        steps, logits = [], model.draft_logits
        with patch.object(model, "draft_logits", lambda x: steps.append(logits(x)) or steps[-1]):
            drafts = draft_chain(step, states, requests, shared)
        seeds = proposer.requests.sampling(requests).seeds
        columns = seeds, step.forward.positions[step.last_rows] + 1, torch.stack(drafts, dim=1)
        chains.extend(map(Chain, *(c.tolist() for c in columns), torch.stack(steps, dim=1).cpu()))
        return drafts

    return record


def draft_error(oracle, chains, request, reply):
    """The worst error in the request's first, middle and last chain of draft logits."""
    tokens = request.prompt + reply.tokens
    seed = int(SamplingParams.of([request.sampling], CPU).seeds)
    own = [
        chain
        for chain in chains
        if chain.seed == seed and len(request.prompt) < chain.known <= len(tokens)
    ]
    errors = [
        (chain.logits - oracle.draft_logits(tokens[: chain.known], chain.drafts)).abs().max()
        for chain in (own[0], own[len(own) // 2], own[-1])
    ]
    return float(torch.stack(errors).max())
