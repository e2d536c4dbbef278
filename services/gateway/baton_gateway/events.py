"""The one stream of events that every API writes out, and the reply that they add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from baton_core.generation import TokenLogprobs

Kind = Literal["reasoning", "text", "call"]
FinishCause = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Piece:
    """More reasoning, more of the answer, or more of the open call's JSON arguments."""

    kind: Kind
    text: str


@dataclass(slots=True)
class CallStart:
    id: str
    name: str


@dataclass(slots=True)
class CallEnd:
    """The open call is whole. Without this event it was cut off or broken, and must not run."""


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    logprobs: list[TokenLogprobs]


@dataclass(slots=True)
class PromptLogprobs:
    """For every prompt token from the second on. Comes once, before any other event."""

    logprobs: list[TokenLogprobs]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def plus(self, other: "Usage", *, same_prompt: bool) -> "Usage":
        """A prompt counts once, however many choices it has."""
        return Usage(
            self.prompt_tokens + (0 if same_prompt else other.prompt_tokens),
            self.cached_tokens + (0 if same_prompt else other.cached_tokens),
            self.output_tokens + other.output_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


@dataclass(frozen=True, slots=True)
class Finish:
    cause: FinishCause
    usage: Usage = Usage()
    stop_string: str | None = None
    stats: Mapping[str, str | int] = field(default_factory=dict)  # of how it was served


Event = Piece | CallStart | CallEnd | Tokens | PromptLogprobs | Finish


@dataclass(slots=True)
class ContentBlock:
    """A run of reasoning or of text, or one call."""

    kind: Kind
    call_id: str = ""
    name: str = ""
    whole: bool = True
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    """The sum of one choice's events."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.blocks: list[ContentBlock] = []
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.finish: Finish | None = None
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case Piece():
                if not self.blocks or self.blocks[-1].kind != event.kind:
                    self.blocks.append(ContentBlock(event.kind))
                self.blocks[-1].pieces.append(event.text)
            case Tokens():
                self.tokens += event.ids
                self.logprobs += event.logprobs
            case CallStart():
                self.blocks.append(ContentBlock("call", event.id, event.name, whole=False))
            case CallEnd():
                self.blocks[-1].whole = True
            case PromptLogprobs():
                self.prompt_logprobs = event.logprobs
            case Finish():
                self.finish = event

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[ContentBlock]:
        return [block for block in self.blocks if block.kind == "call" and block.whole]

    @property
    def usage(self) -> Usage:
        return self.finish.usage if self.finish else Usage()
