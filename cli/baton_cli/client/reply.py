"""One reply of either completions route, put together from its chunks or read whole."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""

    @property
    def decoded_arguments(self) -> object:
        """Or their text, if it is not JSON."""
        with suppress(ValueError):
            return json.loads(self.arguments)
        return self.arguments


@dataclass(frozen=True)
class Position:
    """A token, and the log-probabilities of it and its alternatives. A prompt's first has none."""

    token: str
    logprobs: dict[str, float]

    def __post_init__(self) -> None:
        if self.logprobs and self.token not in self.logprobs:
            raise ValueError(f"the token {self.token!r} has no log-probability")


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    stop_string: str | None = None

    # Not every server gives these.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    stats: Json = field(default_factory=dict)  # from the `baton` field: how it was served

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of the chunks that held output

    @property
    def length(self) -> int:
        """In tokens. A server that does not count them is taken to send one in a chunk."""
        return self.output_tokens or len(self.arrivals)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def seconds_per_token(self) -> float | None:
        """After the first, if the reply came in more than one piece."""
        if min(self.length, len(self.arrivals)) < 2:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (self.length - 1)

    def split_off_reasoning(self) -> None:
        """Out of the text, where a server without a reasoning parser leaves them."""
        thoughts, _, self.text = self.text.rpartition("</think>")
        self.reasoning += thoughts

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.calls
            ]
        return message

    def add(self, chunk: Json) -> None:
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage.get("prompt_tokens") or 0
            self.output_tokens = usage.get("completion_tokens") or 0
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0
        self.prompt_token_ids = chunk.get("prompt_token_ids") or self.prompt_token_ids
        if choices := chunk.get("choices"):
            self._add_choice(choices[0])

    def _add_choice(self, choice: Json) -> None:
        message = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or message.get("content") or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        calls = message.get("tool_calls") or []
        token_ids = choice.get("token_ids") or []
        self.text += text
        self.reasoning += reasoning
        self.token_ids += token_ids
        self.prompt_token_ids = choice.get("prompt_token_ids") or self.prompt_token_ids
        self.positions += _positions(choice.get("logprobs") or {})
        self.stats = choice.get("baton") or self.stats
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        for call in calls:
            self._add_call(call)
        # SGLang's name and vLLM's. Either may hold a token id instead.
        if isinstance(stop := choice.get("matched_stop") or choice.get("stop_reason"), str):
            self.stop_string = stop
        if text or reasoning or calls or token_ids or (self.finish_reason and not self.arrivals):
            self.arrivals.append(time.perf_counter())

    def _add_call(self, part: Json) -> None:
        index = part.get("index")
        function = part.get("function") or {}
        if index is None or index >= len(self.calls):
            index = len(self.calls)
            self.calls.append(Call())
        call = self.calls[index]
        call.id = part.get("id") or call.id
        call.name += function.get("name") or ""
        call.arguments += function.get("arguments") or ""


def _positions(logprobs: Json) -> list[Position]:
    if "content" in logprobs:
        return [
            _position(
                entry["token"],
                entry["logprob"],
                {each["token"]: each["logprob"] for each in entry.get("top_logprobs") or []},
            )
            for entry in logprobs["content"] or []
        ]
    tokens = logprobs.get("tokens") or []
    alternatives = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        _position(token, own, top or {})
        for token, own, top in zip(
            tokens, logprobs.get("token_logprobs", []), alternatives, strict=True
        )
    ]


def _position(token: str, own: float | None, alternatives: Json) -> Position:
    """Some servers write −∞ as null."""
    finite = {
        alternative: value for alternative, value in alternatives.items() if value is not None
    }
    return Position(token, {} if own is None else {**finite, token: own})
