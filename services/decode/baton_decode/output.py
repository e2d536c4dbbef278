"""Turns what steps add to generations into responses. Nothing queues: a slow reader gets several
steps' tokens at once, and holds up nobody."""

import asyncio
from dataclasses import replace

from baton_core.generation import Delta, RequestStats
from baton_core.wire import delta_to_wire
from baton_engine.scheduling.sequence import Generation, SequenceError
from baton_proto.v1.decode_pb2 import DecodeResponse

# Positions with log-probabilities in one message: converting more would hold up an event loop.
_LOGPROBS_PER_MESSAGE = 1024
_LEAST_LOGPROBS = 8  # for each request in it, which is more than a step adds


class OutputCursor:
    """How much of a generation has been sent."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self._next_token = generation.resumed_at
        self._next_prompt_logprob = 0

    @property
    def has_unsent(self) -> bool:
        return self.generation.settled > self._next_token and not self.generation.error

    def advance(self, most_logprobs: int) -> Delta:
        generation = self.generation
        first = self._next_prompt_logprob
        if prompt_logprobs := generation.prompt_logprobs[first : first + most_logprobs]:
            self._next_prompt_logprob += len(prompt_logprobs)
            return Delta(prompt_logprobs=prompt_logprobs)

        tokens = generation.tokens[self._next_token : generation.settled]
        if generation.request.logprobs is not None:
            tokens = tokens[:most_logprobs]
        first = self._next_token - generation.resumed_at
        logprobs = generation.logprobs[first : first + len(tokens)]
        self._next_token += len(tokens)
        delta = Delta(tokens, logprobs, cached_tokens=generation.cached_tokens)
        if generation.finish_reason and self._next_token == len(generation.tokens):
            delta.finish_reason = generation.finish_reason
            delta.stats = stats_of(generation)
        return delta


def stats_of(generation: Generation) -> RequestStats:
    handed_off = generation.loaded_tokens
    return replace(generation.stats, dp_rank=generation.dp_rank, handed_off_tokens=handed_off)


class OutputStream:
    """One gRPC stream of responses: a request's own, or a `Feed` that many share."""

    def __init__(self) -> None:
        self._offered: dict[OutputCursor, None] = {}
        self._error: SequenceError | None = None
        self._is_ready = asyncio.Event()

    def offer(self, cursor: OutputCursor) -> None:
        if cursor.has_unsent:
            self._offered[cursor] = None
            self._is_ready.set()

    def fail(self, error: SequenceError) -> None:
        self._error = error
        self._is_ready.set()

    async def take(self) -> list[DecodeResponse]:
        await self._is_ready.wait()
        self._is_ready.clear()
        if self._error:
            raise self._error
        cursors = [cursor for cursor in self._offered if cursor.has_unsent]
        self._offered = {}
        most_logprobs = max(_LOGPROBS_PER_MESSAGE // max(len(cursors), 1), _LEAST_LOGPROBS)
        responses = []
        for cursor in cursors:
            response = delta_to_wire(cursor.advance(most_logprobs))
            response.id = cursor.generation.id
            responses.append(response)
            self.offer(cursor)
        return responses
