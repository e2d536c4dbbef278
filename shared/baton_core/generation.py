"""What a gateway asks of a decode worker, and what comes back."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from baton_core.errors import RequestError

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")  # fastest first

MAX_LOGPROBS = 20
MAX_PRIORITY = 2**31 - 1
MAX_WEIGHT = 10**6
_EXTRA_TOKEN_IDS = 1 << 20  # beyond a full context; the largest vocabularies have a quarter of that


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is sampled. The same logits, seed and position always give the same token."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def check(self, vocab_size: int) -> None:
        _check_range("temperature", self.temperature, 0, 100)
        _check_range("top_k", self.top_k, 0, 2**31 - 1)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _check_range("seed", self.seed, 0, 2**64 - 1)
        check_tokens("logit_bias", list(self.logit_bias), vocab_size)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100)


@dataclass(frozen=True, slots=True)
class Switches:
    """Turns parts of the serving off for one request. None of them may change the output."""

    prefix_cache: bool = True
    handoff: bool | None = None  # None leaves it to the length of the prompt
    speculation: bool = True
    evict_to: Literal["host", "disk"] | None = None  # the prompt first leaves every faster tier


@dataclass(frozen=True, slots=True)
class Caller:
    """Whose a request is, which decides its place in a queue and the cached pages that it sees."""

    request_id: str = ""
    owner: str = ""  # stands for the key
    tenant: str = ""  # the key's name
    weight: float = 1.0
    priority: int = 0  # among the owner's requests; a higher one goes first
    level: int = 0  # among all requests: the priority, as far as the key may raise it
    cache_salt: bytes = b""
    in_session: bool = False

    def check(self) -> None:
        _check_range("weight", self.weight, 1 / MAX_WEIGHT, MAX_WEIGHT)


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence to continue. A request for `n` choices is `n` of these."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # alternatives to report per output token; None reports nothing
    prompt_logprobs: int | None = None
    grammar: str | None = None  # an llguidance grammar for the whole output
    output: tuple[int, ...] = ()  # tokens that another worker generated, to go on from
    switches: Switches = Switches()
    min_tokens: int = 0  # output tokens before any stop token, unless nothing else may follow
    fallback_grammar: str | None = None  # enforced if `grammar` cannot be compiled
    caller: Caller = Caller()

    def check(self, vocab_size: int, context_length: int) -> None:
        """Raise `RequestError` unless a worker with these limits can serve the request."""
        check_prompt(self.prompt, max(self.max_tokens, 1), vocab_size, context_length)
        _check_range("max_tokens", self.max_tokens, len(self.output) + 1, context_length)
        _check_range("min_tokens", self.min_tokens, 0, self.max_tokens)
        check_tokens("output", list(self.output), vocab_size)
        check_logprobs(self.logprobs, vocab_size)
        check_logprobs(self.prompt_logprobs, vocab_size)
        check_tokens("stop_token_ids", list(self.stop_tokens), vocab_size)
        self.sampling.check(vocab_size)
        self.caller.check()
        if self.switches.evict_to not in (None, *TIERS[1:]):
            raise RequestError("evict_to must be host or disk.", "evict_to")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The model's own log-probabilities at one position, before penalties and temperature."""

    logprob: float
    top_tokens: list[int]  # most likely first
    top_logprobs: list[float]
    rank: int = 0  # of a prompt token: 1 + how many were likelier. 0 where it is not known


@dataclass(slots=True)
class RequestStats:
    """What serving one request took."""

    dp_rank: int = 0
    handed_off_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    verify_steps: int = 0
    host_tokens: int = 0
    disk_tokens: int = 0


@dataclass(slots=True)
class Delta:
    """What is new in one generation since its previous delta."""

    tokens: list[int] = field(default_factory=list)  # a stop token is included
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    # For prompt tokens from the second on, in order, and all before the first output token.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    cached_tokens: int = 0  # a total, not an increment
    finish_reason: FinishReason | None = None
    stats: RequestStats | None = None  # beside the finish reason

    def extend(self, later: "Delta") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.cached_tokens = later.cached_tokens
        self.finish_reason = later.finish_reason
        self.stats = later.stats


def check_size(token_ids: int, context_length: int) -> None:
    """Refuse a message that would take seconds to read, before any of it is read."""
    if token_ids > (limit := context_length + _EXTRA_TOKEN_IDS):
        raise RequestError(
            f"A request may hold {limit} token ids in its prompt, output, stop tokens and "
            f"logit_bias together, but this one has {token_ids}."
        )


def check_prompt(prompt: list[int], new_tokens: int, vocab_size: int, context_length: int) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.", "prompt")
    check_tokens("prompt", prompt, vocab_size)
    if len(prompt) + new_tokens > context_length:
        raise RequestError(
            f"The maximum context length is {context_length} tokens, but this request has "
            f"{len(prompt)} prompt tokens and asks for {new_tokens} more.",
            "prompt" if len(prompt) >= context_length else "max_tokens",
            "context_length_exceeded",
        )


def check_logprobs(alternatives: int | None, vocab_size: int) -> None:
    _check_range("logprobs", alternatives or 0, 0, min(MAX_LOGPROBS, vocab_size))


def check_tokens(name: str, tokens: list[int], vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{name} has token id {token}, but ids run from 0 to {vocab_size - 1}.", name
            )


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise RequestError(f"{name} must be between {low} and {high}, not {value}.", name)
