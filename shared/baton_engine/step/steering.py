"""What a request does to its logits before sampling: penalties, bias, a grammar, `min_tokens`."""

from collections import Counter
from collections.abc import Collection
from math import inf

import numpy as np
import torch
from torch import Tensor

from baton_core.generation import Sampling
from baton_engine.distributed.devices import upload
from baton_engine.scheduling.plan import Draw


class Steering:
    """Holds a request's token tables on the device, since each may span the vocabulary."""

    def __init__(self, draw: Draw, device: torch.device) -> None:
        bias = draw.sampling.logit_bias
        self._bias = _Amounts(bias, device) if bias else None
        self._prompt = _tensor(draw.prompt, device) if draw.prompt else None
        self._stop_tokens = _tensor(draw.stop_tokens, device) if draw.stop_tokens else None

    def apply_(self, logits: Tensor, positions: Tensor, draw: Draw, drafts: list[int]) -> None:
        """`logits` are the rows of one draw, for the tokens at `positions`.

        Each row's penalties count the drafts before it.
        """
        if draw.sampling.penalises:
            for accepted, row in enumerate(logits):
                self._penalise_(row, draw.sampling, draw.output + drafts[:accepted])
        if self._bias:
            self._bias.add_to_(logits)
        if draw.masks:
            _mask_(logits, draw.masks)
        if draw.earliest_stop and self._stop_tokens is not None:
            _hold_back_(logits, self._stop_tokens, positions < draw.earliest_stop)

    def _penalise_(self, logits: Tensor, sampling: Sampling, output: list[int]) -> None:
        """The repetition penalty is transformers', over prompt and output. The rest is OpenAI's."""
        if (penalty := sampling.repetition_penalty) != 1:
            seen = _tensor(output, logits.device)
            if self._prompt is not None:
                seen = torch.cat([self._prompt, seen])
            values = logits[seen]  # a repeated token gets the same value twice
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        if output and (presence or frequency):
            amounts = {token: -presence - frequency * n for token, n in Counter(output).items()}
            _Amounts(amounts, logits.device).add_to_(logits)


class _Amounts:
    """What to add to the logits of some tokens."""

    def __init__(self, amounts: dict[int, float], device: torch.device) -> None:
        self._tokens = _tensor(amounts.keys(), device)
        self._values = _tensor(amounts.values(), device, np.float32)

    def add_to_(self, logits: Tensor) -> None:
        logits[..., self._tokens] += self._values


def _mask_(logits: Tensor, masks: list[bytes]) -> None:
    bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
    allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
    logits.masked_fill_(upload(torch.from_numpy(allowed == 0), logits.device), -inf)


def _hold_back_(logits: Tensor, stop_tokens: Tensor, too_early: Tensor) -> None:
    """Bar the stop tokens from the rows that are too early, unless that would bar every token."""
    barred = logits.index_fill(1, stop_tokens, -inf)
    applies = too_early & (barred.amax(1) > -inf)
    torch.where(applies[:, None], barred, logits, out=logits)


def _tensor(values: Collection[float], device: torch.device, dtype: type = np.int64) -> Tensor:
    return upload(torch.from_numpy(np.fromiter(values, dtype, len(values))), device)
