"""What a request does to its logits before sampling: penalties, bias and a grammar's masks."""

from collections import Counter
from math import inf

import numpy as np
import torch
from torch import Tensor

from baton_core.generation import Sampling
from baton_engine.devices import upload
from baton_engine.plan import Draw


def steer_(logits: Tensor, draw: Draw, drafts: list[int]) -> None:
    """`logits` are the rows of one draw. Each row's penalties count the drafts before it."""
    sampling = draw.sampling
    if sampling.penalises:
        for accepted, row in enumerate(logits):
            _penalise_(row, sampling, draw.prompt, draw.output + drafts[:accepted])
    if sampling.logit_bias:
        _add_(logits, sampling.logit_bias)
    if draw.masks:
        bits = np.frombuffer(b"".join(draw.masks), np.uint8).reshape(len(draw.masks), -1)
        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
        logits.masked_fill_(upload(torch.from_numpy(allowed == 0), logits.device), -inf)


def _penalise_(logits: Tensor, sampling: Sampling, prompt: list[int], output: list[int]) -> None:
    """The repetition penalty is transformers', over prompt and output. The others are OpenAI's."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = upload(torch.tensor(prompt + output), logits.device)
        values = logits[seen]  # a repeated token gets the same value twice
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if output:
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        _add_(logits, {token: -presence - frequency * n for token, n in Counter(output).items()})


def _add_(logits: Tensor, amounts: dict[int, float]) -> None:
    tokens, values = (
        torch.tensor(list(amounts)),
        torch.tensor(list(amounts.values()), dtype=logits.dtype),
    )
    logits[..., upload(tokens, logits.device)] += upload(values, logits.device)
