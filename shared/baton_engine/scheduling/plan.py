"""What the leader tells the ranks to do in a step, and what they report. All plain data.

The ranks keep each request's page tables and sampling state, so a plan holds only what changed.
A request is named by its row in their request table.
"""

from msgspec import Struct, field

from baton_core.generation import Sampling, TokenLogprobs
from baton_core.layout import Layout
from baton_engine.tiers.disk_jobs import DiskJob, DiskResult


class Segment(Struct, array_like=True, gc=False):
    """Consecutive tokens of one request: a prompt chunk, or a decode step with its drafts."""

    request_row: int
    tokens: list[int]
    start: int  # the position of the first
    next_token: int | None = None  # the one after these; if it is not known, it is sampled
    drafts: int = 0  # how many of the last tokens are guesses
    # The step before, which is still running, will supply the tokens and the start on the device.
    # Until then the tokens are placeholders, and `start` is the latest that it can be.
    is_carried: bool = False
    prompt_logprobs: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> bool:
        return self.next_token is None

    @property
    def prompt_tokens(self) -> int:
        """Those before the token that samples."""
        return len(self.tokens) - self.drafts - self.samples

    @property
    def known_successors(self) -> list[int]:
        """The token after each of the leading rows, which are those that sample nothing."""
        if self.next_token is not None:
            return [*self.tokens[1:], self.next_token]
        return self.tokens[1 : len(self.tokens) - self.drafts]


class PageUpdate(Struct, array_like=True, gc=False):
    """New entries of a request's page table in one cache group."""

    request_row: int
    group: int
    first: int
    pages: list[int]


class SampleSpec(Struct):
    """How a request samples. It comes with the request's first segment that samples."""

    request_row: int
    sampling: Sampling
    logprobs: int | None = None
    prompt: list[int] = []  # these two are filled only for a penalty or a proposer that needs them
    output: list[int] = []
    stop_tokens: frozenset[int] = frozenset()  # filled only when `min_tokens` needs them
    earliest_stop: int = 0  # the first position where one of those may be sampled


class KVSend(Struct):
    """Pages of one cache group to send, once this step has filled them."""

    link: str
    dp_rank: int  # of the receiving worker
    transfer: int
    group: int
    offset: int  # how many of the group's pages the transfer has sent before
    pages: list[int]


class KVRecv(Struct):
    """The pages reserved for a transfer. Until it ends, each step writes what has arrived."""

    transfer: int
    pages: list[list[int]]  # for each cache group


class KVSave(Struct):
    """Pages of one cache group to copy to the host tier, before this step can reuse them."""

    number: int  # rising in each replica, from 1
    group: int
    pages: list[int]
    slots: list[int]


class KVRestore(Struct):
    """A transfer from the host tier. It is reported and ended as a `KVRecv` is."""

    transfer: int
    pages: list[list[int]]  # for each cache group
    slots: list[list[int]]


class Transport(Struct, frozen=True):
    """How a rank can exchange KV with another device. Without a back end it needs host memory."""

    backend: str = ""
    device: str = ""  # unique among all machines


class LinkSpec(Struct, frozen=True):
    """A connection from the ranks of a prefill worker to those of a decode worker."""

    id: str
    rendezvous: str
    sender: Layout
    receiver: Layout
    key: bytes = b""  # each end must prove that it knows this
    is_direct: bool = False  # from device to device, and not through host memory


class ProfileCommand(Struct):
    """Start a torch profile that is to be saved under this path, or without one, stop and save."""

    path: str | None = None


class ProfileReport(Struct):
    file: str = ""
    failure: str = ""


class ReplicaPlan(Struct):
    segments: list[Segment] = []
    page_updates: list[PageUpdate] = []
    sample_specs: list[SampleSpec] = []
    released: list[int] = []  # requests whose sampling state can go, before any spec is read
    sends: list[KVSend] = []
    recvs: list[KVRecv] = []
    saves: list[KVSave] = []
    restores: list[KVRestore] = []
    ended_recvs: list[int] = []  # transfers whose pages must not be written any more

    def __bool__(self) -> bool:
        transfers = self.sends, self.recvs, self.saves, self.restores, self.ended_recvs
        return bool(self.segments or self.released or any(transfers))


class StepPlan(Struct, tag=True):
    replicas: list[ReplicaPlan]
    open_links: list[LinkSpec] = []
    close_links: list[str] = []
    awaits_pages: bool = False  # a link is connecting, or pages are on their way in or out
    awaits_masks: bool = False  # stop before sampling, until `GrammarMasks` come
    overlaps: bool = False  # leave this step running while the next is planned and launched
    reports_expert_counts: bool = False
    disk_jobs: dict[int, list[DiskJob]] = field(default_factory=dict)  # by rank, for other nodes
    profile: ProfileCommand | None = None

    def __bool__(self) -> bool:
        commands = self.open_links, self.close_links, self.disk_jobs, self.profile
        return any(self.replicas) or any(commands) or self.awaits_pages

    @property
    def computes(self) -> bool:
        """If so, a replica with nothing to do still runs every layer, to serve its experts."""
        return any(replica.segments for replica in self.replicas)


# By request: a bitmask of the allowed tokens for each row that samples, as far as the grammar takes
# the drafts. A request whose masks were late has none, and its step is discarded.
Masks = dict[int, list[bytes]]


class GrammarMasks(Struct, tag=True):
    replicas: list[Masks]


class SegmentOutput(Struct):
    tokens: list[int] = []  # the accepted drafts, then one more
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    drafts: list[int] = []  # guesses at what follows
    is_finite: bool = True  # if not, its states or logits held NaN or infinity; the rest is void
    is_discarded: bool = False


class LinkReport(Struct):
    is_connected: bool
    failure: str | None
    unsent_bytes: int
    is_busy: bool = False  # it has just carried a chunk, so more may follow


class RankReport(Struct):
    """What came of a step on one rank."""

    outputs: list[SegmentOutput] = []
    received: dict[int, int] = field(default_factory=dict)  # transfer → pages in place
    saved: int = 0  # the number of the last save that has ended
    disk_results: list[DiskResult] = []
    links: dict[str, LinkReport] = field(default_factory=dict)
    kv_bytes: int = 0  # sent or received since the start
    transport: Transport = Transport()
    profile: ProfileReport | None = None  # if the plan has a command for the profiler
    # If the plan asks: by layer, the tokens of each of this rank's expert slots since the start.
    expert_counts: dict[int, list[int]] = field(default_factory=dict)
