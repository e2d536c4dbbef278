"""Small steps on a CPU, which repeat the kernel calls of an earlier step of the same size.

For a few tokens, the Python between the kernels would take a quarter of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import Decoder

_MOST_TOKENS = 32  # in a step; past that, the kernels dwarf the Python
_KEPT_TOKENS = 64  # in all recordings, each of which holds on to its activations
_SHORTEST_SPAN = 512


@dataclass(frozen=True, slots=True)
class _Recorded:
    tokens: Tensor
    batch: Batch
    replay: Callable[[], Tensor]

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        self.tokens.copy_(tokens)
        self.batch.positions.copy_(batch.positions)
        self.batch.requests.copy_(batch.requests)
        for group, slots in self.batch.slots.items():
            slots.copy_(batch.slots[group])
        return self.replay()


class Replays:
    """Stands in for the model of a single rank. A result is valid until the next call."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._recorded: dict[tuple[int, int], _Recorded] = {}  # least recently used first
        self._missed: tuple[int, int] | None = None

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        span = max(1 << (batch.size.longest - 1).bit_length(), _SHORTEST_SPAN)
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
        """The page tables are resident, so only the tokens and their places need fixed copies."""
        fixed_tokens = tokens.clone()
        positions = batch.positions.clone()
        requests = batch.requests.clone()
        fixed = replace(
            batch,
            size=replace(batch.size, segments=len(tokens), longest=span),
            positions=positions,
            requests=requests,
            slots={group: slots.clone() for group, slots in batch.slots.items()},
            own_positions=positions,
            own_requests=requests,
        )
        model = self._model
        with batch.cache.telling(
            lambda prefix: None
        ):  # or replays would repeat a hand-off's copies
            states, replay = model.ops.record(lambda: model(fixed_tokens, fixed))
        return states, _Recorded(fixed_tokens, fixed, replay)
