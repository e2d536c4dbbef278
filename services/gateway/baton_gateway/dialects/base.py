"""What the dialects share: reading a body, and writing a reply whole or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from baton_core.errors import RequestError
from baton_gateway import jsontext, limits
from baton_gateway.errors import Failure
from baton_gateway.events import Block, Event, Piece, PromptLogprobs, Reply, Tokens, Usage
from baton_gateway.fanout import Update
from baton_gateway.gateway import Gateway
from baton_gateway.planning import Plan
from baton_gateway.threads import stop_if_abandoned
from baton_gateway.visit import Visit

T = TypeVar("T")
Json = dict[str, Any]
Frames = Iterable[Json]
# Options that would change the answer if they were honoured, each with the values that would not.
Unsupported = Mapping[str, tuple[object, ...]]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_SCORES_ON_LOOP = 512
_SCORE_BYTES = 32  # about what a log-probability takes as JSON

StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
# A name stands unescaped in the model's call syntax.
ToolName = Annotated[str, Field(pattern=r'^[^\s"<>`{｜]+$', max_length=256)]


@dataclass(frozen=True, slots=True)
class Stream:
    frames: AsyncGenerator[Frames]
    failure: Callable[[Failure], Frames]
    terminator: bytes


class Fields(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        stop_if_abandoned()
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parse(cls, content: bytes | str, subject: str = "The request body") -> Self:
        try:
            given = jsontext.loads(content)
        except ValueError as error:
            raise RequestError(f"{subject} cannot be read as JSON: {error}.") from None
        if not isinstance(given, dict):
            raise RequestError(f"{subject} must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _most_telling(error.errors(include_url=False), given) from None


class Body(Fields):
    """The body of a POST, which knows how to answer itself."""

    # What this API calls the fields that errors name in the typed request.
    field_names: ClassVar[Mapping[str | None, str]] = {}

    @staticmethod
    def error_body(failure: Failure) -> Json:
        usual = "invalid_request_error" if failure.status < 500 else "server_error"
        kind = _ERROR_TYPES.get(failure.status, usual)
        details = {"message": failure.message, "param": failure.field, "code": failure.code}
        return {"error": {"type": kind, **details}}

    @abstractmethod
    async def answer(self, gateway: Gateway, visit: Visit) -> Json | Stream: ...


class Generating(Body):
    """A body that takes a place in a worker's queue."""

    prompt_cache_key: str | None = None  # names the session, unless a header does


def _most_telling(errors: list[ErrorDetails], given: Json) -> RequestError:
    """A union has an error for each of its forms. The form that was meant has the deepest, and
    one that is not about the value's type."""
    error = max(errors, key=lambda e: (len(_path(e, given)), not e["type"].endswith("_type")))
    path = _path(error, given)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    message = error["msg"].removeprefix("Value error, ")
    return RequestError(f"{field}: {message}." if field else f"{message}.", field or None)


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The error's location, without the names that pydantic gives to a union's forms."""
    steps = list(error["loc"])
    missing = [steps.pop()] if error["type"] == "missing" else []
    path = []
    for step in steps:
        with suppress(LookupError, TypeError):
            value = value[step]
            path.append(step)
    return path + missing


class Writer(ABC):
    """Writes the replies to one request."""

    terminator: ClassVar[bytes] = b""

    def __init__(self, gateway: Gateway, plan: Plan) -> None:
        self.gateway = gateway
        self.plan = plan
        self.replies = [Reply() for _ in range(plan.size)]
        self.opening_usage = Usage()  # the prompt's counts, which `opening` may report

    @property
    def response_id(self) -> str:
        """What the client knows the reply by."""
        return self.plan.id

    async def respond(self, visit: Visit, *, stream: bool) -> Json | Stream:
        visit.span.set_attribute("gen_ai.response.id", self.response_id)
        visit.span.set_attribute("gen_ai.request.stream", stream)
        updates = self.gateway.run(self.plan, visit)
        if stream:
            return Stream(self._frames(updates, visit), self.failure, self.terminator)
        held = 0
        async with aclosing(updates):
            async for index, events in updates:
                await run_writer(partial(self.collect, index), events, visit)
                held += sum(_scores_in(event) for event in events if isinstance(event, Tokens))
                if held > limits.HELD_LOGPROBS:
                    raise RequestError(
                        f"The reply is above the limit of {limits.HELD_LOGPROBS} "
                        "log-probabilities. Ask for fewer, or for a stream.",
                        "logprobs",
                    )
        await self.conclude(visit)
        return await visit.threads.run(held * _SCORE_BYTES, self.whole)

    async def _frames(
        self, updates: AsyncGenerator[Update], visit: Visit
    ) -> AsyncGenerator[Frames]:
        async with aclosing(updates):
            index, events = await anext(updates)
            self.opening_usage = visit.usage
            opening = list(self.opening())
            yield opening + await run_writer(partial(self._news, index), events, visit)
            async for index, events in updates:
                yield await run_writer(partial(self._news, index), events, visit)
        await self.conclude(visit)
        yield self.closing()

    def _news(self, index: int, events: list[Event]) -> list[Json]:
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

    async def conclude(self, visit: Visit) -> None:  # noqa: B027
        """Runs once the replies are complete, before the client is told so."""

    @abstractmethod
    def closing(self) -> Frames: ...

    @abstractmethod
    def failure(self, failure: Failure) -> Frames: ...


async def run_writer(write: Callable[[list[Event]], T], events: list[Event], visit: Visit) -> T:
    """Most updates hold a token or two. A whole prompt's scores would hold up the event loop."""
    scores = sum(map(_scores_in, events))
    if scores <= _SCORES_ON_LOOP:
        return write(events)
    return await visit.threads.run(scores * _SCORE_BYTES, partial(write, events))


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
    def open_block(self, index: int, block: Block) -> Frames: ...

    @abstractmethod
    def grow_block(self, index: int, block: Block, text: str) -> Frames: ...

    @abstractmethod
    def close_block(self, index: int, block: Block) -> Frames: ...


def join_parts(parts: Iterable[str]) -> str:
    """The text parts of one message."""
    return "\n".join(parts)
