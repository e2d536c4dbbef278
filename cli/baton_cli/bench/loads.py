"""The requests of a benchmark, in a form that the server takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from pydantic import BaseModel

from baton_cli.client.lookups import KEYS
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Refusal, Server

DEFAULT_TOKENS = 128  # in a prompt and in a reply

_WORDS = [key.lower() for key in KEYS]  # about a token each
# Past the control tokens. The second is for a model with a very small vocabulary.
_TOKEN_IDS = [range(1000, 30_000), range(300, 1000)]


class TraceSummary(BaseModel, frozen=True):
    file: str
    digest: str  # of the requests that are replayed
    requests: int
    block_size: int
    truncates: bool


class Load(BaseModel, frozen=True):
    """Conversations of `turns` requests. All start alike, and each turn adds random tokens.

    A trace has its own lengths, and `output_tokens` is then a cap on them, or 0.
    """

    name: str
    prefix_tokens: int
    prompt_tokens: int
    output_tokens: int
    turns: int
    trace: TraceSummary | None = None

    def is_same_work(self, other: "Load") -> bool:
        renamable = {"trace": {"file"}}
        return self.model_dump(exclude=renamable) == other.model_dump(exclude=renamable)

    def __str__(self) -> str:
        if trace := self.trace:
            cap = f", up to {self.output_tokens} tokens out" if self.output_tokens else ""
            cut = ", truncated to fit" if trace.truncates else ""
            return f"{self.name}: {trace.requests} requests of {trace.file}{cap}{cut}"
        shared = f"{self.prefix_tokens} shared and " if self.prefix_tokens else ""
        turns = f", for {self.turns} turns" if self.turns > 1 else ""
        return (
            f"{self.name}: {shared}{self.prompt_tokens} tokens in, {self.output_tokens} out{turns}"
        )


@dataclass(frozen=True)
class PromptForm:
    """Token ids give exact lengths. Words are for chat, and for servers that take no ids."""

    api: str
    alphabet: Sequence[int] | Sequence[str]
    extensions: Json = field(default_factory=dict)  # beyond OpenAI's API, which the server takes
    extra_body: Json = field(default_factory=dict)

    @classmethod
    async def find(
        cls, server: Server, api: str | None, extra_body: Json, *, wants_token_ids: bool
    ) -> Self:
        """The first that the server takes. This also warms it up."""
        wanted: list[Json] = [{"ignore_eos": True}, {}]
        if wants_token_ids:
            wanted.insert(0, {"ignore_eos": True, "return_token_ids": True})
        forms = [cls("completions", ids) for ids in _TOKEN_IDS]
        forms += [cls("completions", _WORDS), cls("chat", _WORDS)]
        trial = Load(name="trial", prefix_tokens=0, prompt_tokens=32, output_tokens=8, turns=1)
        for plain in (form for form in forms if api in (None, form.api)):
            for extensions in wanted:
                form = replace(plain, extensions=extensions, extra_body=extra_body)
                ends = Conversation(form, trial, random.Random(), [form.alphabet[-1]])
                try:
                    await server.generate(ends.next_request())
                    return form
                except Refusal as error:
                    refusal = error
        raise refusal

    @property
    def is_text(self) -> bool:
        return isinstance(self.alphabet[0], str)

    def draw(self, rng: random.Random, count: int) -> list[int | str]:
        return list(rng.choices(self.alphabet, k=count))

    def content(self, drawn: Sequence[int | str]) -> str | list[int | str]:
        return " ".join(map(str, drawn)) if self.is_text else list(drawn)

    def request(self, prompt: Json, output_tokens: int) -> Json:
        fields = {"max_tokens": output_tokens, "temperature": 0, "stream": True}
        return {**prompt, **fields, **self.extensions, **self.extra_body}


class Conversation:
    def __init__(
        self, form: PromptForm, load: Load, rng: random.Random, prefix: list[int | str]
    ) -> None:
        self._form = form
        self._load = load
        self._rng = rng
        self._prompt = list(prefix)  # in chat, since the last reply
        self._messages: list[Json] = []

    def next_request(self) -> Json:
        self._prompt += self._form.draw(self._rng, self._load.prompt_tokens)
        content = self._form.content(self._prompt)
        if self._form.api == "chat":
            self._messages.append({"role": "user", "content": content})
        prompt = {"messages": list(self._messages)} if self._messages else {"prompt": content}
        return self._form.request(prompt, self._load.output_tokens)

    def add_reply(self, reply: Reply) -> None:
        if self._messages:
            self._messages.append({"role": "assistant", "content": reply.text})
            self._prompt = []
        elif self._form.is_text:
            self._prompt.append(reply.text.strip())
        else:
            self._prompt += reply.token_ids or self._form.draw(self._rng, reply.length)
