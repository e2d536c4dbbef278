"""Small steps on a CPU, which repeat the kernel calls of an earlier step of the same size.

For a few tokens, the Python between the kernels would take a quarter of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import Decoder
from baton_kernels import TokenMap

_MOST_TOKENS = 32  # in a step; past that, the kernels dwarf the Python
_KEPT_TOKENS = 64  # in all recordings, each of which holds on to its activations
_SHORTEST_SPAN = 512


@dataclass(frozen=True, slots=True)
class _Recorded:
    tokens: Tensor
    batch: Batch
    replay: Callable[[], Tensor]

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        _copy_(self.tokens, self.batch, tokens, batch)
        return self.replay()


class Replays:
    """Stands in for the model of a single rank. A result is valid until the next call."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._recorded: dict[tuple[int, int], _Recorded] = {}  # least recently used first
        self._missed: tuple[int, int] | None = None

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        span = max(1 << (batch.longest - 1).bit_length(), _SHORTEST_SPAN)
        size = len(tokens), span
        if recorded := self._recorded.pop(size, None):
            self._recorded[size] = recorded
            return recorded(tokens, batch)
        # Recording slows a step, so a size has to come up twice.
        if len(tokens) > _MOST_TOKENS or size != self._missed:
            self._missed = size
            return self._model(tokens, batch)
        while len(tokens) + sum(count for count, _ in self._recorded) > _KEPT_TOKENS:
            del self._recorded[next(iter(self._recorded))]
        states, self._recorded[size] = self._record(tokens, batch, span)
        return states

    def _record(self, tokens: Tensor, batch: Batch, span: int) -> tuple[Tensor, _Recorded]:
        ids, positions, sequences, slots = tokens.new_empty(4, len(tokens))
        page_table = tokens.new_empty(len(tokens), -(-span // batch.cache.page_size))
        own = TokenMap(positions, sequences, page_table)
        fixed = replace(batch, own=own, positions=positions, slots=slots, longest=span)
        _copy_(ids, fixed, tokens, batch)
        model = self._model
        states, replay = model.ops.record(lambda: model(ids, fixed))
        return states, _Recorded(ids, fixed, replay)


def _copy_(ids: Tensor, fixed: Batch, tokens: Tensor, batch: Batch) -> None:
    ids.copy_(tokens)
    fixed.positions.copy_(batch.positions)
    fixed.slots.copy_(batch.slots)
    fixed.own.sequences.copy_(batch.own.sequences)
    # No token sees the pages that either table has beyond the other.
    rows, pages = map(min, fixed.own.page_table.shape, batch.own.page_table.shape)
    fixed.own.page_table[:rows, :pages] = batch.own.page_table[:rows, :pages]
