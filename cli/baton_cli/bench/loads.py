"""The requests of a benchmark, in a form that the server takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import BaseModel

from baton_cli.client.lookups import KEYS
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Refusal, Server

_WORDS = [key.lower() for key in KEYS]  # about a token each
# Past the control tokens. The second is for a model with a very small vocabulary.
_TOKEN_IDS = [range(1000, 30_000), range(300, 1000)]


class Load(BaseModel, frozen=True):
    """Conversations of `turns` requests. All start alike, and each turn adds random tokens."""

    name: str
    prefix_tokens: int
    prompt_tokens: int
    output_tokens: int
    turns: int

    def __str__(self) -> str:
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
    fields: Json

    @classmethod
    async def find(cls, server: Server, api: str | None, load: Load, extra_body: Json) -> Self:
        """The first that the server takes. This also warms it up."""
        extensions: Json = {"ignore_eos": True}
        if load.turns > 1:
            extensions["return_token_ids"] = True
        forms = [cls("completions", ids, {}) for ids in _TOKEN_IDS]
        forms += [cls("completions", _WORDS, {}), cls("chat", _WORDS, {})]
        trial = load.model_copy(
            update={"prefix_tokens": 0, "prompt_tokens": 32, "output_tokens": 8}
        )
        for plain in (form for form in forms if api in (None, form.api)):
            for fields in (extensions, {}):
                form = replace(plain, fields=fields | extra_body)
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
        content = " ".join(map(str, self._prompt)) if self._form.is_text else list(self._prompt)
        if self._form.api == "chat":
            self._messages.append({"role": "user", "content": content})
        prompt = {"messages": list(self._messages)} if self._messages else {"prompt": content}
        fields = {"max_tokens": self._load.output_tokens, "temperature": 0, "stream": True}
        return {**prompt, **fields, **self._form.fields}

    def add_reply(self, reply: Reply) -> None:
        if self._messages:
            self._messages.append({"role": "assistant", "content": reply.text})
            self._prompt = []
        elif self._form.is_text:
            self._prompt.append(reply.text.strip())
        else:
            self._prompt += reply.token_ids or self._form.draw(self._rng, reply.length)
