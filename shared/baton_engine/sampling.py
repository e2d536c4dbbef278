"""Sampling as a pure function of the logits, the request's settings and the position."""

from collections import Counter
from math import inf

import numpy as np
import torch
from torch import Tensor

from baton_core.generation import Sampling, TokenLogprobs
from baton_engine.plan import Draw
from baton_kernels import Ops, SamplingRows

_ALL_BITS = 2**64 - 1


def sample(ops: Ops, logits: Tensor, rows: list[tuple[Sampling, int]]) -> list[int]:
    """A token from each row of logits, given its settings and the position that it will take."""

    def column(values: list[float] | list[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    settings = [sampling for sampling, _ in rows]
    parameters = SamplingRows(
        temperature=column([sampling.temperature for sampling in settings], torch.float32),
        top_k=column([sampling.top_k for sampling in settings], torch.int32),
        top_p=column([sampling.top_p for sampling in settings], torch.float32),
        min_p=column([sampling.min_p for sampling in settings], torch.float32),
        noise_keys=column([_noise_key(s.seed, position) for s, position in rows], torch.int64),
    )
    return ops.sample(logits, parameters).tolist()


def steer_(logits: Tensor, draw: Draw, drafts: list[int]) -> None:
    """Apply penalties, bias and grammar to a draw's rows. Each row counts the drafts before it."""
    sampling = draw.sampling
    if sampling.penalises:
        for row, accepted in zip(logits, range(len(drafts) + 1), strict=True):
            _penalise_(row, sampling, draw.prompt, draw.output + drafts[:accepted])
    if sampling.logit_bias:
        logits[:, list(sampling.logit_bias)] += logits.new_tensor([*sampling.logit_bias.values()])
    if draw.masks:
        bits = np.frombuffer(b"".join(draw.masks), np.uint8).reshape(len(draw.masks), -1)
        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -inf)


def score(ops: Ops, logits: Tensor, tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    chosen = torch.tensor(tokens, dtype=torch.int32, device=logits.device)
    columns = [column.tolist() for column in ops.logprobs(logits, chosen, alternatives)]
    return [TokenLogprobs(*row) for row in zip(*columns, strict=True)]


def _penalise_(logits: Tensor, sampling: Sampling, prompt: list[int], output: list[int]) -> None:
    """The repetition penalty is transformers', over prompt and output. The others are OpenAI's."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*prompt, *output}), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if counts := Counter(output):
        costs = [
            sampling.presence_penalty + sampling.frequency_penalty * n for n in counts.values()
        ]
        logits[list(counts)] -= logits.new_tensor(costs)


def _noise_key(seed: int, position: int) -> int:
    """Signed, for int64. The seed is mixed first, or neighbouring seeds would share noise."""
    return _mix(_mix(seed) + position) - 2**63


def _mix(x: int) -> int:
    """One step of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _ALL_BITS
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _ALL_BITS
    return x ^ x >> 31
