"""Log-probabilities of prompts and of sampled tokens, on their way to the host."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from baton_core.generation import TokenLogprobs
from baton_engine.distributed.devices import download, upload_array
from baton_engine.models.decoder import Decoder
from baton_engine.scheduling.plan import Segment
from baton_engine.step.inputs import Forward
from baton_engine.step.passes import row_sums
from baton_kernels import Ops

_SCORED_ROWS = 256  # the logits of a whole prompt would not fit in memory

Scores = list[Tensor]  # the fields of `TokenLogprobs`, for several rows


def score(ops: Ops, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
    return [download(column) for column in ops.logprobs(logits, tokens, alternatives)]


def entries(scores: Scores) -> list[TokenLogprobs]:
    rows = zip(*(column.tolist() for column in scores), strict=True)
    return [TokenLogprobs(*row) for row in rows]


@dataclass(slots=True)
class PromptRows:
    """What the host needs of a segment's rows that sample nothing."""

    scores: list[Scores] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)  # of their states and logits

    @property
    def is_finite(self) -> bool:
        return all(sums.isfinite().all() for sums in self.sums)

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        return [entry for scores in self.scores for entry in entries(scores)]


def read_prompt(model: Decoder, forward: Forward, segment: Segment, first_row: int) -> PromptRows:
    prompt = PromptRows()
    successors = segment.known_successors
    if forward.state_sums is not None:
        prompt.sums.append(download(forward.state_sums.narrow(0, first_row, len(successors))))
    if segment.prompt_logprobs is None:
        return prompt
    for offset in range(0, len(successors), _SCORED_ROWS):
        tokens = upload_array(
            successors[offset : offset + _SCORED_ROWS], np.int32, model.ops.device
        )
        logits = model.logits(forward.states.narrow(0, first_row + offset, len(tokens)))
        scores = score(model.ops, logits, tokens, segment.prompt_logprobs)
        prompt.sums.append(download(row_sums(logits)))
        prompt.scores.append([*scores, download(_ranks_(logits, tokens))])
    return prompt


def _ranks_(logits: Tensor, tokens: Tensor) -> Tensor:
    """Overwrites the logits, since a second tensor of their size costs more than counting."""
    own = logits.gather(1, tokens.long()[:, None])
    return 1 + logits.gt_(own).sum(1).int()
