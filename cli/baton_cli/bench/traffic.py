"""Sends a load at a fixed concurrency, or with Poisson arrivals."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from pydantic import BaseModel

from baton_cli.bench.loads import Conversation, Load, PromptForm
from baton_cli.client.reply import Reply
from baton_cli.client.server import Server, ServerError
from baton_core.tasks import all_of


class Level(BaseModel, frozen=True):
    """How hard a server is pressed: one of the first two is set."""

    concurrency: int | None = None
    rate: float | None = None  # conversations a second
    conversations: int

    def __str__(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


@dataclass
class Traffic:
    replies: list[Reply] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    seconds: float = 0


async def send(
    server: Server,
    form: PromptForm,
    load: Load,
    level: Level,
    seed: str,
    advance: Callable[[], None],
) -> Traffic:
    """One seed gives every server the same prompts at the same times."""
    rng = random.Random(seed)
    traffic = Traffic()
    prefix = form.draw(rng, load.prefix_tokens)
    numbers = iter(range(level.conversations))

    async def converse(number: int) -> None:
        name = f"{seed}/{number}"
        conversation = Conversation(form, load, random.Random(name), prefix)
        for _ in range(load.turns):
            try:
                reply = await server.generate(conversation.next_request())
                conversation.add_reply(reply)
                traffic.replies.append(reply)
            except ServerError as error:
                traffic.errors.append(str(error))
                return
            finally:
                advance()

    async def keep_busy() -> None:
        for number in numbers:
            await converse(number)

    async def arrive(number: int, delay: float) -> None:
        await asyncio.sleep(delay)
        await converse(number)

    start = time.perf_counter()
    if level.rate:
        await all_of(map(arrive, numbers, arrival_times(rng, level.rate, level.conversations)))
    else:
        await all_of(keep_busy() for _ in range(level.concurrency or 1))
    traffic.seconds = time.perf_counter() - start
    return traffic


def arrival_times(rng: random.Random, rate: float, count: int) -> list[float]:
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
