"""What a request does to its logits before sampling: penalties, bias, a grammar, `min_tokens`."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from baton_engine.distributed.devices import upload, upload_array
from baton_engine.scheduling.plan import SampleSpec, Segment


class Penalties:
    """The repetition penalty is transformers', over prompt and output. The other two are OpenAI's.

    Tokens are counted on the device, so a step need not wait to see those of the step before.
    """

    def __init__(self, spec: SampleSpec, vocab_size: int, device: torch.device) -> None:
        self._sampling = spec.sampling
        self._counts = _count(spec.output, vocab_size, device)
        self._in_prompt = None
        if spec.sampling.repetition_penalty != 1:
            self._in_prompt = _count(spec.prompt, vocab_size, device) > 0

    def apply_(self, logits: Tensor, drafts: Tensor) -> None:
        """Row i follows the first i drafts, and so counts them."""
        counts = self._counts
        if len(drafts):
            precedes = counts.new_ones(len(logits), len(drafts)).tril(-1)
            columns = drafts.long().expand_as(precedes)
            counts = counts.repeat(len(logits), 1).scatter_add_(1, columns, precedes)
        in_output = counts > 0
        sampling = self._sampling
        if self._in_prompt is not None:
            penalty = sampling.repetition_penalty
            penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
            torch.where(in_output | self._in_prompt, penalised, logits, out=logits)
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits -= counts * sampling.frequency_penalty + in_output * sampling.presence_penalty

    def count_(self, sampled: Tensor, accepted: Tensor) -> None:
        """Add the tokens that the request keeps: the `accepted` drafts, and one more."""
        is_kept = torch.arange(len(sampled), device=sampled.device) <= accepted
        self._counts.index_add_(0, sampled, is_kept.float())


class LogitsProcessor:
    """Holds a request's token tables on the device, since each may span the vocabulary."""

    def __init__(self, spec: SampleSpec, vocab_size: int, device: torch.device) -> None:
        self.penalties = Penalties(spec, vocab_size, device) if spec.sampling.penalises else None
        self._bias: tuple[Tensor, Tensor] | None = None
        if bias := spec.sampling.logit_bias:
            tokens = upload_array(list(bias), np.int64, device)
            self._bias = tokens, upload_array(list(bias.values()), np.float32, device)
        self._earliest_stop = spec.earliest_stop
        self._stop_tokens = None
        if spec.stop_tokens:
            self._stop_tokens = upload_array(list(spec.stop_tokens), np.int64, device)

    @staticmethod
    def is_needed_for(spec: SampleSpec) -> bool:
        return bool(spec.sampling.penalises or spec.sampling.logit_bias or spec.stop_tokens)

    def process_logits_(
        self, logits: Tensor, tokens: Tensor, positions: Tensor, segment: Segment
    ) -> None:
        """For the rows of one segment: `tokens` gave them, and they predict `positions`."""
        if self.penalties:
            self.penalties.apply_(logits, drafts=tokens[1:])
        if self._bias:
            biased, amounts = self._bias
            logits[:, biased] += amounts
        earliest_start = segment.start - segment.drafts  # a carried segment's is not known
        if self._stop_tokens is not None and earliest_start < self._earliest_stop:
            _hold_back_(logits, self._stop_tokens, positions < self._earliest_stop)


def mask_logits_(logits: Tensor, masks: list[bytes]) -> None:
    """Rows beyond the masks follow a draft that the grammar refuses or ends at, so go unused."""
    masks = masks[: len(logits)]
    bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
    allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
    logits[: len(masks)].masked_fill_(upload(torch.from_numpy(allowed == 0), logits.device), -inf)


def _hold_back_(logits: Tensor, stop_tokens: Tensor, too_early: Tensor) -> None:
    """Bar the stop tokens from the rows that are too early, unless that would bar every token."""
    barred = logits.index_fill(1, stop_tokens, -inf)
    applies = too_early & (barred.amax(1) > -inf)
    torch.where(applies[:, None], barred, logits, out=logits)


def _count(tokens: list[int], vocab_size: int, device: torch.device) -> Tensor:
    counts = np.bincount(np.array(tokens, np.int64), minlength=vocab_size)
    return upload_array(counts, np.float32, device)
