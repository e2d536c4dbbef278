"""What the dialects share in writing a reply, whole or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import ClassVar, TypeVar

from baton_core.errors import RequestError
from baton_gateway import limits
from baton_gateway.dialects.base import Frames, Json, Stream
from baton_gateway.errors import Failure
from baton_gateway.events import ContentBlock, Event, Piece, PromptLogprobs, Reply, Tokens, Usage
from baton_gateway.fanout import Update
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request_context import RequestContext

T = TypeVar("T")

_SCORES_ON_LOOP = 512
_SCORE_BYTES = 32  # about what a log-probability takes as JSON


class Writer(ABC):
    """Writes the replies to one request."""

    terminator: ClassVar[bytes] = b""

    def __init__(self, gateway: Gateway, plan: RequestPlan) -> None:
        self.gateway = gateway
        self.plan = plan
        self.replies = [Reply() for _ in range(plan.size)]
        self.opening_usage = Usage()  # the prompt's counts, which `opening` may report

    @property
    def request_id(self) -> str:
        return self.plan.prompts[0].choices[0].caller.request_id

    @property
    def response_id(self) -> str:
        """What the client knows the reply by."""
        return self.request_id

    async def respond(self, context: RequestContext, *, stream: bool) -> Json | Stream:
        context.span.set_attribute("gen_ai.response.id", self.response_id)
        context.span.set_attribute("gen_ai.request.stream", stream)
        updates = self.gateway.run(self.plan, context)
        if stream:
            return Stream(self._frames(updates, context), self.failure, self.terminator)
        held = 0
        async with aclosing(updates):
            async for index, events in updates:
                await run_writer(partial(self.collect, index), events, context)
                held += sum(_scores_in(event) for event in events if isinstance(event, Tokens))
                if held > limits.HELD_LOGPROBS:
                    raise RequestError(
                        f"The reply is above the limit of {limits.HELD_LOGPROBS} "
                        "log-probabilities. Ask for fewer, or for a stream.",
                        "logprobs",
                    )
        await self.conclude(context)
        return await context.threads.run(held * _SCORE_BYTES, self.whole)

    async def _frames(
        self, updates: AsyncGenerator[Update], context: RequestContext
    ) -> AsyncGenerator[Frames]:
        async with aclosing(updates):
            index, events = await anext(updates)
            self.opening_usage = context.usage
            opening = list(self.opening())
            yield opening + await run_writer(partial(self._update_frames, index), events, context)
            async for index, events in updates:
                yield await run_writer(partial(self._update_frames, index), events, context)
        await self.conclude(context)
        yield self.closing()

    def _update_frames(self, index: int, events: list[Event]) -> list[Json]:
        return list(self.update(index, events))

    def collect(self, index: int, events: list[Event]) -> None:
        """Add the events to a reply that will be written whole."""
        for event in events:
            self.replies[index].add(event)

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Frames:
        return ()

    @abstractmethod
    def update(self, index: int, events: list[Event]) -> Frames:
        """Add the events to their reply, and say what is new."""

    async def conclude(self, context: RequestContext) -> None:  # noqa: B027
        """Runs once the replies are complete, before the client is told so."""

    @abstractmethod
    def closing(self) -> Frames: ...

    @abstractmethod
    def failure(self, failure: Failure) -> Frames: ...


async def run_writer(
    write: Callable[[list[Event]], T], events: list[Event], context: RequestContext
) -> T:
    """Most updates hold a token or two. A whole prompt's scores would hold up the event loop."""
    scores = sum(map(_scores_in, events))
    if scores <= _SCORES_ON_LOOP:
        return write(events)
    return await context.threads.run(scores * _SCORE_BYTES, partial(write, events))


def _scores_in(event: Event) -> int:
    if isinstance(event, Tokens | PromptLogprobs) and event.logprobs:
        return len(event.logprobs) * (1 + len(event.logprobs[0].top_tokens))
    return 0


class BlockWriter(Writer):
    """For APIs that stream one reply as numbered blocks, each opened, grown and closed."""

    @property
    def reply(self) -> Reply:
        return self.replies[0]

    def update(self, index: int, events: list[Event]) -> Frames:
        blocks = self.reply.blocks
        for event in events:
            known = len(blocks)
            self.reply.add(event)
            if known and (len(blocks) > known or self.reply.finish):
                yield from self.close_block(known - 1, blocks[known - 1])
            if len(blocks) > known:
                yield from self.open_block(known, blocks[known])
            if isinstance(event, Piece):
                yield from self.grow_block(len(blocks) - 1, blocks[-1], event.text)

    @abstractmethod
    def open_block(self, index: int, block: ContentBlock) -> Frames: ...

    @abstractmethod
    def grow_block(self, index: int, block: ContentBlock, text: str) -> Frames: ...

    @abstractmethod
    def close_block(self, index: int, block: ContentBlock) -> Frames: ...
