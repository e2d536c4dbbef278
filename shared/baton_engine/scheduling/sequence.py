"""The state of one request in a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Protocol

from baton_core.errors import ModelError, RequestError
from baton_core.generation import (
    FinishReason,
    GenerationRequest,
    RequestStats,
    Sampling,
    TokenLogprobs,
)
from baton_engine.scheduling.plan import Destination, Draw


class Phase(Enum):
    """WAITING → (RECEIVING →) RUNNING → DONE. Preemption leads back to WAITING."""

    WAITING = auto()  # holds no pages
    RECEIVING = auto()  # holds pages that a prefill worker is to fill
    RUNNING = auto()
    DONE = auto()  # holds no pages


class Constraint(Protocol):
    """A grammar, part-way through an output."""

    def masks(self, drafts: list[int]) -> list[bytes]:
        """For the next token, and after each draft that is allowed. Empty, to sit out a step."""

    def advance(self, token: int) -> None: ...
    @property
    def finished(self) -> bool: ...


class Drafter(Protocol):
    """Guesses from the tokens alone what follows them."""

    def draft(self, tokens: list[int]) -> list[int]: ...


@dataclass(slots=True)
class Import:
    """One attempt to have a prefill worker fill the pages from `first_page` on."""

    id: int
    first_page: int
    pages: int
    announced: int = 0  # how many the prefill worker says that it has sent
    landed: int = 0


@dataclass(slots=True)
class Export:
    """The pages from `first_page` on go to a decode worker, and nothing is sampled."""

    destination: Destination
    first_page: int
    sent: int = 0


@dataclass(frozen=True, slots=True)
class UnseenDraw:
    """A draw that has been planned, but whose tokens have not come back."""

    index: int  # among the draws of its step
    draw: Draw


@dataclass(eq=False)
class Sequence:
    request: GenerationRequest
    constraint: Constraint | None = None
    drafter: Drafter | None = None
    export: Export | None = None
    import_threshold: int | None = None  # fewest uncached tokens to ask a prefill worker for
    on_change: Callable[[], None] = lambda: None

    phase: Phase = Phase.WAITING
    tokens: list[int] = field(init=False)  # the prompt, then the output
    speculates: bool = field(init=False)
    drafts: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    computed: int = 0  # leading tokens that are in the cache
    incoming: Import | None = None
    unseen: UnseenDraw | None = None
    previous_draw: int | None = None  # its place among the draws of the latest plan

    cached_tokens: int = 0
    stats: RequestStats = field(default_factory=RequestStats)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of the tokens drawn here
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: RequestError | ModelError | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.speculates = self.request.switches.speculation
        for token in self.request.output:
            self.append(token)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def drawn(self) -> int:
        """Output tokens from this worker."""
        return self.generated - len(self.request.output)

    @property
    def goal(self) -> int:
        """How many tokens this worker has to run. The last is always the decode worker's."""
        return len(self.tokens) - (self.export is not None)

    @property
    def uncomputed(self) -> int:
        """How many tokens it wants of a step's chunk. A decode step needs none."""
        decoding = self.unseen or self.computed == len(self.tokens) - 1
        return 0 if decoding or self.phase is not Phase.RUNNING else self.goal - self.computed

    @property
    def finished(self) -> bool:
        if self.export:
            unsent = len(self.pages) - self.export.first_page - self.export.sent
            return self.computed == self.goal and unsent <= 0
        return bool(self.finish_reason or self.error)

    @cached_property
    def sampling_without_bias(self) -> Sampling:
        return replace(self.request.sampling, logit_bias={})

    @property
    def table_entries(self) -> int:
        """How much a draw carries when the ranks do not hold the request's token tables."""
        request = self.request
        penalised = len(request.prompt) if request.sampling.repetition_penalty != 1 else 0
        held_back = len(request.stop_tokens) if request.min_tokens else 0
        return len(request.sampling.logit_bias) + penalised + held_back

    @property
    def prompt_logprobs_wanted(self) -> int | None:
        return None if self.generated else self.request.prompt_logprobs

    def imports_from(self, cached: int) -> bool:
        """Whether a prefill worker is to compute what follows `cached` tokens."""
        threshold = self.import_threshold
        return threshold is not None and len(self.tokens) - cached >= max(threshold, 2)

    def append(self, token: int) -> None:
        """Add an output token, and set `finish_reason` if it is the last."""
        self.tokens.append(token)
        if self.constraint:
            self.constraint.advance(token)
        if token in self.request.stop_tokens or (self.constraint and self.constraint.finished):
            self.finish_reason = FinishReason.STOP
        elif self.generated == self.request.max_tokens:
            self.finish_reason = FinishReason.LENGTH
