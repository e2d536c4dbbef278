"""What the scheduler tells the ranks to do in a step, and what they report. All plain data."""

from msgspec import Struct, field

from baton_core.generation import Sampling, TokenLogprobs
from baton_core.layout import Layout


class Draw(Struct):
    """How to sample after a segment's last known token, and after each of its drafts."""

    sampling: Sampling
    drafts: int = 0  # the segment's last tokens are guesses
    logprobs: int | None = None
    prompt: list[int] = []  # these two are filled only when a penalty needs them
    output: list[int] = []
    masks: list[bytes] = []  # a grammar's bitmask of allowed tokens, for each row
    stop_tokens: frozenset[int] = frozenset()  # filled only when `min_tokens` needs them
    earliest_stop: int = 0  # the first position where one of those may be drawn
    # The same request's place among the draws of the step before. The ranks then still hold its
    # token tables, so `prompt`, `stop_tokens` and `sampling.logit_bias` are left empty.
    previous: int | None = None

    @property
    def needs_history(self) -> bool:
        """Whether the host must see these tokens before it can describe the next draw."""
        return self.sampling.penalises or bool(self.masks)


class Segment(Struct):
    """Consecutive tokens of one sequence: a prompt chunk, or a decode step with its drafts."""

    tokens: list[int]
    start: int  # the position of the first
    pages: list[int]
    # Either the sequence already has a token after these, or one is drawn.
    next_token: int | None = None
    draw: Draw | None = None
    prompt_logprobs: int | None = None
    # The draw of the step before, still running, that will supply the tokens and the start.
    # Until then the tokens are placeholders, and `start` is the latest that it can be.
    carried: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def known_successors(self) -> list[int]:
        """The token after each of the leading rows, which are those that draw nothing."""
        if self.next_token is not None:
            return [*self.tokens[1:], self.next_token]
        return self.tokens[1 : len(self.tokens) - (self.draw.drafts if self.draw else 0)]


class Destination(Struct, frozen=True):
    """Where a prefill worker sends the pages of a prompt."""

    link: str
    transfer: int
    replica: int


class Shipment(Struct):
    """Pages to send once this step has filled them."""

    destination: Destination
    offset: int  # how many pages of the transfer went before
    pages: list[int]


class Landing(Struct):
    """Pages reserved for a transfer. Whatever has arrived for it is written to them."""

    transfer: int
    pages: list[int]


class LinkSpec(Struct, frozen=True):
    """A connection from the ranks of a prefill worker to those of a decode worker."""

    id: str
    rendezvous: str
    sender: Layout
    receiver: Layout
    key: bytes = b""  # each end must prove that it knows this


class ReplicaPlan(Struct):
    segments: list[Segment] = []
    shipments: list[Shipment] = []
    landings: list[Landing] = []
    oldest_transfer: int = 0  # pages that arrive for an older one are dropped

    def __bool__(self) -> bool:
        return bool(self.segments or self.shipments or self.landings)


class Plan(Struct):
    replicas: list[ReplicaPlan]
    open_links: list[LinkSpec] = []
    close_links: list[str] = []
    runs_ahead: bool = False  # leave this step running while the next is planned and launched

    def __bool__(self) -> bool:
        return bool(any(self.replicas) or self.open_links or self.close_links)

    @property
    def computes(self) -> bool:
        """If so, a replica with nothing to do still runs every layer, to serve its experts."""
        return any(replica.segments for replica in self.replicas)

    @property
    def can_be_continued_unseen(self) -> bool:
        draws = [segment.draw for replica in self.replicas for segment in replica.segments]
        return bool(draws) and all(draw and not draw.needs_history for draw in draws)


class Outcome(Struct):
    """What came of one segment."""

    tokens: list[int] = []  # the accepted drafts, then one more
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    drafts: list[int] = []  # the draft layer's guesses at what follows
    is_finite: bool = (
        True  # if not, its states or logits held NaN or infinity, and the rest is void
    )


class Report(Struct):
    """One rank's account of a step."""

    outcomes: list[Outcome] = []
    landed: list[int] = []  # for each landing, how many of its pages are in place
    broken_links: dict[str, str] = field(default_factory=dict)  # id → cause
    kv_bytes: int = 0  # sent or received since the start
    unsent_bytes: int = 0
