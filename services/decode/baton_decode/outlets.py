"""Turns what steps add to sequences into responses. Nothing queues: a slow reader gets several
steps' tokens at once, and holds up nobody."""

import asyncio

from baton_core.errors import ModelError, RequestError
from baton_core.generation import Delta
from baton_core.wire import delta_to_wire
from baton_engine.scheduling.sequence import Sequence
from baton_proto.v1.decode_pb2 import DecodeResponse

# Positions with log-probabilities in one message: converting more would hold up an event loop.
_SCORES_PER_MESSAGE = 1024
_LEAST_SCORES = 8  # for each request in it, which is more than a step adds


class Cursor:
    """How much of a sequence has been sent."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._tokens = self._scores = 0

    @property
    def has_news(self) -> bool:
        return self.sequence.drawn > self._tokens and not self.sequence.error

    def advance(self, most_scores: int) -> Delta:
        sequence = self.sequence
        if scores := sequence.prompt_logprobs[self._scores : self._scores + most_scores]:
            self._scores += len(scores)
            return Delta(prompt_logprobs=scores)
        logprobs = sequence.logprobs[self._tokens : self._tokens + most_scores]
        tokens = sequence.tokens[self._tokens - sequence.drawn :]
        if logprobs:
            tokens = tokens[: len(logprobs)]
        self._tokens += len(tokens)
        delta = Delta(tokens, logprobs, cached_tokens=sequence.cached_tokens)
        if sequence.finish_reason and not self.has_news:
            delta.finish_reason, delta.stats = sequence.finish_reason, sequence.stats
        return delta


class Outlet:
    """One gRPC stream of responses: a request's own, or a feed that many share."""

    def __init__(self) -> None:
        self._offered: dict[Cursor, None] = {}
        self._error: RequestError | ModelError | None = None
        self._is_ready = asyncio.Event()

    def offer(self, cursor: Cursor) -> None:
        if cursor.has_news:
            self._offered[cursor] = None
            self._is_ready.set()

    def fail(self, error: RequestError | ModelError) -> None:
        self._error = error
        self._is_ready.set()

    async def take(self) -> list[DecodeResponse]:
        await self._is_ready.wait()
        self._is_ready.clear()
        if self._error:
            raise self._error
        cursors, self._offered = self._offered, {}
        most_scores = max(_SCORES_PER_MESSAGE // max(len(cursors), 1), _LEAST_SCORES)
        responses = []
        for cursor in cursors:
            if cursor.has_news:
                responses.append(response := delta_to_wire(cursor.advance(most_scores)))
                response.id = cursor.sequence.request.id
                self.offer(cursor)
        return responses
