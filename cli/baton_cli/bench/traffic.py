"""Sends a load at a fixed concurrency, or at given times."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from pydantic import BaseModel

from baton_cli.bench.loads import Conversation, Load, PromptForm
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Overloaded, Server, ServerError
from baton_core.tasks import all_of


class Level(BaseModel, frozen=True):
    """How hard a server is pressed: one of the first three is set."""

    concurrency: int | None = None
    rate: float | None = None  # conversations a second
    time_scale: float | None = None  # multiplies a trace's own times
    conversations: int  # each request of a trace counts as one

    def __str__(self) -> str:
        if self.time_scale:
            return f"time ×{self.time_scale:g}"
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


@dataclass
class Traffic:
    replies: list[Reply] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    seconds: float = 0
    refused: int = 0  # the errors that were for lack of room
    missing_tokens: int = 0  # by which replies fell short of their intended lengths
    too_long: int = 0
    truncated: int = 0
    reusable_tokens: int | None = None

    def add_reply(self, reply: Reply, intended_length: int) -> None:
        self.replies.append(reply)
        self.missing_tokens += max(intended_length - reply.length, 0)

    def add_error(self, error: ServerError) -> None:
        self.errors.append(str(error))
        if isinstance(error, Overloaded):
            self.refused += 1


class Workload(ABC):
    """Where a benchmark's requests come from."""

    load: Load

    @abstractmethod
    async def find_form(self, server: Server, api: str | None, extra_body: Json) -> PromptForm: ...

    @abstractmethod
    async def send(
        self, server: Server, form: PromptForm, level: Level, seed: str, advance: Callable[[], None]
    ) -> Traffic:
        """One seed gives every server the same prompts at the same times."""


class RandomWorkload(Workload):
    def __init__(self, load: Load) -> None:
        self.load = load

    async def find_form(self, server: Server, api: str | None, extra_body: Json) -> PromptForm:
        return await PromptForm.find(server, api, extra_body, wants_token_ids=self.load.turns > 1)

    async def send(
        self, server: Server, form: PromptForm, level: Level, seed: str, advance: Callable[[], None]
    ) -> Traffic:
        load = self.load
        rng = random.Random(seed)
        traffic = Traffic()
        prefix = form.draw(rng, load.prefix_tokens)

        async def converse(number: int) -> None:
            conversation = Conversation(form, load, random.Random(f"{seed}/{number}"), prefix)
            for _ in range(load.turns):
                try:
                    reply = await server.generate(conversation.next_request())
                    conversation.add_reply(reply)
                    traffic.add_reply(reply, load.output_tokens)
                except ServerError as error:
                    traffic.add_error(error)
                    return
                finally:
                    advance()

        times = arrival_times(rng, level.rate, level.conversations) if level.rate else None
        traffic.seconds = await run_jobs(converse, level, times)
        return traffic


async def run_jobs(
    job: Callable[[int], Awaitable[None]], level: Level, start_times: Sequence[float] | None
) -> float:
    """Each at its time, or else in order at the level's concurrency. Returns the seconds taken."""
    numbers = iter(range(level.conversations))
    start = time.perf_counter()

    async def keep_busy() -> None:
        for number in numbers:
            await job(number)

    async def arrive(number: int, start_time: float) -> None:
        await asyncio.sleep(start + start_time - time.perf_counter())
        await job(number)

    if start_times is None:
        await all_of(keep_busy() for _ in range(level.concurrency or 1))
    else:
        await all_of(map(arrive, numbers, start_times))
    return time.perf_counter() - start


def arrival_times(rng: random.Random, rate: float, count: int) -> list[float]:
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
