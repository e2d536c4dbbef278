"""The state of one request in a worker."""

import time
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from baton_core.errors import AbortedError, ModelError, RequestError
from baton_core.generation import (
    Caller,
    FinishReason,
    GenerationRequest,
    RequestStats,
    TokenLogprobs,
)
from baton_engine.scheduling.plan import Segment

if TYPE_CHECKING:
    from baton_engine.connector.sources import KVSource

SequenceError = RequestError | ModelError | AbortedError


class Phase(Enum):
    """WAITING → (LOADING →) RUNNING → DONE. Preemption and a failed load lead back to WAITING."""

    WAITING = auto()  # holds no pages
    LOADING = auto()  # holds pages that a KV source is to fill
    RUNNING = auto()
    DONE = auto()  # holds no pages


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one cache group."""

    first: int  # the index of `pages[0]`; those before it are outside the group's window
    pages: list[int]
    synced: int = 0  # the ranks know the entries before this index
    likely_hits: Collection[int] = ()  # indices that a later request is likely to need

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def between(self, first: int, end: int) -> list[int]:
        """Those that it holds from index `first` up to `end`."""
        return self.pages[max(first - self.first, 0) : max(end - self.first, 0)]


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """A prompt whose KV is to be computed, for all its tokens but the last. It samples nothing."""

    id: str
    tokens: list[int]
    _: KW_ONLY
    caller: Caller = field(default_factory=Caller)
    uses_prefix_cache: bool = True
    wanted_prompt_logprobs: int | None = None  # how many alternatives
    kv_sources: list["KVSource"] = field(default_factory=list)  # asked in turn for what is uncached
    on_change: Callable[[], None] = lambda: None

    phase: Phase = Phase.WAITING
    arrived_at: float = field(default_factory=time.monotonic)
    is_promoted: bool = False  # its priority was raised since it waited, so it preempts nobody
    has_preempted: bool = False
    is_held_back: bool = False  # if so it is not admitted, and those behind it may be
    prefetched_from: int | None = None  # the position from which its pages were read from disk
    dp_rank: int = 0
    page_keys: list[bytes] = field(default_factory=list)
    admissions: int = 0
    # These hold for the latest admission.
    request_row: int = -1  # in the ranks' request table
    page_tables: list[PageTable] = field(default_factory=list)  # for each cache group
    capacity: int = 0  # every group has pages up to this position
    computed: int = 0  # leading tokens that are in the KV cache
    scheduled: int = 0  # and that will be, once the planned steps have run

    cached_tokens: int = 0
    loaded_tokens: int = 0  # that another worker computed for it
    stats: RequestStats = field(default_factory=RequestStats)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # its reader may clear this
    scored_tokens: int = 0  # how many entries that list has been given
    error: SequenceError | None = None

    @property
    def name(self) -> str:
        """For logs."""
        return self.caller.request_id or self.id

    @property
    def goal(self) -> int:
        """How many tokens this worker has to run. The last is always a decode worker's."""
        return len(self.tokens) - 1

    @property
    def final_length(self) -> int:
        """The most tokens that it will have run by its end."""
        return self.goal

    @property
    def generated(self) -> int:
        return 0

    @property
    def has_output(self) -> bool:
        return self.generated > 0

    @property
    def reusable_keys(self) -> list[bytes]:
        """Log-probabilities of the prompt need its hidden states, which no cache keeps."""
        may_reuse = self.uses_prefix_cache and self.wanted_prompt_logprobs is None
        return self.page_keys if may_reuse else []

    @property
    def uncomputed(self) -> int:
        """How many tokens it wants of a step's chunk. A decode step needs none."""
        if self.scheduled >= len(self.tokens) - 1 or self.phase is not Phase.RUNNING:
            return 0
        return self.goal - self.scheduled

    def add_prompt_logprobs(self, start: int, entries: list[TokenLogprobs]) -> None:
        """Entries from that of row `start` on. A prompt that is recomputed repeats some."""
        new = entries[self.scored_tokens - start :]
        self.prompt_logprobs += new
        self.scored_tokens += len(new)


@dataclass(slots=True)
class GrammarState:
    """How far a grammar has followed an output. It runs beside the steps, and so lags them."""

    checked: int  # how many of the sequence's tokens it has passed
    masks: list[bytes]  # for the token after those, and after each draft that it allows
    is_slow: bool = False  # then no step is planned ahead of its masks


class Generation(Sequence):
    """A sequence that goes on by sampling. `tokens` holds the prompt, and then the output."""

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(
            request.id,
            list(request.prompt),
            caller=request.caller,
            uses_prefix_cache=request.switches.prefix_cache,
            wanted_prompt_logprobs=request.prompt_logprobs,
        )
        self.request = request
        self.max_length = len(request.prompt) + request.max_tokens
        self.speculates = request.switches.speculation
        self.drafts: list[int] = []
        self.grammar: GrammarState | None = None
        self.inflight: Segment | None = None  # it samples, and its tokens have not come back
        self.has_sent_sample_spec = False  # in the latest admission

        self.logprobs: list[TokenLogprobs] = []  # of the tokens sampled here
        self.finish_reason: FinishReason | None = None
        self.extend(list(request.output))
        self.resumed_at = len(self.tokens)  # the tokens from here on were sampled by this worker

    @property
    def goal(self) -> int:
        return len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def final_length(self) -> int:
        return self.max_length

    @property
    def settled(self) -> int:
        """How many tokens may be sent. A grammar may yet end the output within the rest."""
        return self.grammar.checked if self.grammar else len(self.tokens)

    @property
    def is_settled(self) -> bool:
        return self.settled == len(self.tokens)

    def extend(self, tokens: list[int]) -> None:
        """Add output tokens, up to the one that sets `finish_reason`."""
        for token in tokens:
            self.tokens.append(token)
            self.wanted_prompt_logprobs = None  # they all come before the first output token
            if token in self.request.stop_tokens:
                self.finish_reason = FinishReason.STOP
                return
            if len(self.tokens) == self.max_length:
                self.finish_reason = FinishReason.LENGTH
                return

    def stop_at(self, length: int) -> None:
        del self.tokens[length:]
        del self.logprobs[length - self.resumed_at :]
        self.finish_reason = FinishReason.STOP
