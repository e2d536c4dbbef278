"""Draws prompts, and has a server answer them by a chosen path."""

import random
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from baton_cli.client.lookups import TOKENS_PER_LINE, Table
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Refusal, Server
from baton_cli.verify.deployment import Deployment
from baton_cli.verify.findings import Unchecked
from baton_cli.verify.tolerances import Tolerances
from baton_cli.verify.traces import TOP_LOGPROBS, Trace

NEW_TOKENS = 8
_ROOM = 64  # that a check may add to a prompt
_SWITCHES_OFF = {"prefix_cache": False, "handoff": False, "speculation": False}
_EXTENSIONS = {"ignore_eos": True, "return_token_ids": True, "repetition_penalty": 1}
_ORDINARY_IDS = range(300, 1000)


@dataclass(frozen=True)
class Limits:
    seed: int
    max_length: int
    tolerance: float | None


class Probe:
    def __init__(self, server: Server, deployment: Deployment, limits: Limits) -> None:
        self.server = server
        self.deployment = deployment
        self.limits = limits
        self.rng = random.Random(limits.seed)
        self.longest = min(limits.max_length, (server.context_length or sys.maxsize) - _ROOM)
        self.tolerances = Tolerances(deployment.precision, deployment.is_exact, limits.tolerance)
        self.passed_checks: set[str] = set()  # the checks that have passed
        self.reached: set[tuple[str, int]] = set()  # decode workers, and their replicas
        self._extensions: Json = _EXTENSIONS
        self._session = ""
        self.start_session()

    @classmethod
    async def of(cls, server: Server, limits: Limits) -> Self:
        probe = cls(server, await Deployment.of(server), limits)
        if not probe.deployment.workers:
            try:
                await server.generate({"prompt": "Hello", "max_tokens": 1, **_EXTENSIONS})
            except Refusal:
                probe._extensions = {}
        return probe

    @property
    def lengths(self) -> list[int]:
        wanted = self.deployment.lengths(NEW_TOKENS)
        return sorted({max(min(length, self.longest), 3) for length in wanted})

    @property
    def verified_switches(self) -> dict[str, bool]:
        """The switches for what has passed its own check, so that others try it in combination."""
        return {
            "handoff": "hand-off" in self.passed_checks,
            "speculation": "speculation" in self.passed_checks,
        }

    def start_session(self) -> None:
        """Requests stay on one pair of workers until the next call."""
        self._session = f"verify-{secrets.token_hex(8)}"

    def question(self, lines: int) -> list[Json]:
        """Its answer depends on the context, so a fault in the cache shows."""
        table = Table.draw(self.rng, lines, self.rng.uniform(0.5, 1))  # the top may be cut off
        return [{"role": "user", "content": table.question}]

    async def prompt(self, length: int) -> list[int]:
        """A question in the model's own format, cut to length behind its first token."""
        messages = self.question(length // TOKENS_PER_LINE + 1)
        tokens = await self.tokenize(messages=messages)
        tokens = tokens or await self.tokenize(prompt=messages[0]["content"])
        tokens += self.rng.choices(_ORDINARY_IDS, k=length - len(tokens))
        return tokens[:1] + tokens[len(tokens) - length + 1 :]

    async def tokenize(self, **content: object) -> list[int]:
        """Empty if the server has no such route, or does not take this content."""
        with suppress(Refusal):
            match await self.server.call("/tokenize", {"model": self.server.model, **content}):
                case {"tokens": list(tokens)}:
                    return tokens
        return []

    async def ask(self, body: Json, *, pinned: bool = True, **path: bool | str) -> Reply:
        """Greedy unless the body says otherwise. The cache, hand-off and drafts are off unless
        `path` turns them on, on a server that has those switches."""
        switches = {"baton": _SWITCHES_OFF | path} if self.deployment.workers else {}
        extensions = {} if "messages" in body else self._extensions
        body = {"temperature": 0, **extensions, **switches, **body}
        reply = await self.server.generate(body, session=self._session if pinned else None)
        if reply.stats:
            self.reached.add((reply.stats["worker"], reply.stats["dp_rank"]))
        elif path.get("handoff") or path.get("speculation"):
            raise Unchecked("replies lack the `baton` field, which a proxy may have dropped")
        return reply

    async def trace(
        self,
        prompt: list[int],
        new_tokens: int = NEW_TOKENS,
        fields: Json | None = None,
        /,
        *,
        echo: bool = False,
        pinned: bool = True,
        **path: bool | str,
    ) -> Trace:
        body = {"prompt": prompt, "max_tokens": new_tokens, "logprobs": TOP_LOGPROBS, "echo": echo}
        reply = await self.ask(body | (fields or {}), pinned=pinned, **path)
        start = len(prompt) if echo else 0
        # A server that ignores `echo` may still give more entries than a short prompt has.
        if len(reply.positions) <= (max(start, reply.length) if echo else 0):
            subject = "log-probabilities of a prompt" if echo else "log-probabilities"
            raise Unchecked(f"the server gives no {subject}")
        read = reply.positions[:start]
        written = reply.positions[start:]
        return Trace(prompt, reply.token_ids, read, written, reply.cached_tokens, reply.stats)

    async def extended(self, trace: Trace, count: int | None = None) -> list[int]:
        """The prompt, with the first `count` tokens of its reply."""
        if not (tokens := trace.tokens):
            text = "".join(position.token for position in trace.written)
            tokens = await self.tokenize(prompt=text, add_special_tokens=False)
        if not tokens:
            raise Unchecked("the server has neither return_token_ids nor /tokenize")
        return trace.prompt + tokens[:count]
