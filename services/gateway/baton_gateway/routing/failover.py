"""Streams one sequence to its end, over as many decode workers as it takes.

The next worker gets the tokens so far, and rebuilds penalties and grammar from them. Sampling uses
only the logits, seed and position, and the parser never learns that the worker changed.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

import grpc

from baton_core import wire
from baton_core.errors import AbortedError, ModelError, RequestError
from baton_core.generation import Delta, GenerationRequest
from baton_core.settings import Settings
from baton_core.tracing import Tracing, mark_failed, trace_metadata
from baton_gateway.errors import OverloadedError, UnavailableError
from baton_gateway.request_context import RequestContext
from baton_gateway.routing.losses import WorkerLosses
from baton_gateway.routing.router import Placement, Replica, Router, same_weights
from baton_gateway.routing.worker_client import Attempt, AttemptError
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.worker_pb2 import WorkerStatus

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1


class FailoverStream:
    def __init__(
        self,
        request: GenerationRequest,
        index: int,
        placement: Placement,
        context: RequestContext,
        router: Router,
        tracing: Tracing,
        settings: Settings,
    ) -> None:
        self.failovers = 0
        self.worker = ""
        self.dp_rank = 0
        self._request = request
        self._index = index
        self._placement = placement
        self._context = context
        self._router = router
        self._tracing = tracing
        self._settings = settings
        self._output: list[int] = []
        self._source: WorkerStatus | None = None  # a worker that the output came from
        self._refusals: dict[str, AttemptError] = {}  # by worker
        self._attempts = 0
        self._losses = WorkerLosses(settings.max_failovers)
        self._deadline = inf  # for finding the next worker
        self._prefill: Replica | None = None

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Ends with a delta that has a finish reason. Closing it early stops the worker."""
        while True:
            decode, prefill = await self._find_workers()
            try:
                with self._attempt(decode, prefill) as attempt:
                    while True:
                        delta = await attempt.read()
                        self._record_output(delta.tokens, decode.status)
                        yield delta
                        if delta.finish_reason:
                            return
            except AttemptError as error:
                await self._handle_failure(error, decode, attempt.is_accepted)

    def rewrite(self, output: list[int]) -> None:
        """Have the next call of `deltas` go on from this output."""
        self._output = list(output)
        self._context.unfinished.add(self._index)

    def accepted(self) -> None:
        self._deadline = inf
        self._context.workers.add(self.worker)
        self._context.accepted.set()

    def prefilled(self) -> None:
        if prefill := self._prefill:
            prefill.client.own_load[prefill.dp_rank] -= 1
        self._prefill = None

    def finished(self) -> None:
        self._context.unfinished.discard(self._index)

    def _record_output(self, tokens: list[int], worker: WorkerStatus) -> None:
        self._output += tokens
        self._losses.note_progress()
        if self._source is None or worker.weights_digest:
            self._source = worker

    async def _find_workers(self) -> tuple[Replica, Replica | None]:
        """A reply that has begun waits for a worker to come up. A new one is refused at once."""
        request = replace(self._request, output=tuple(self._output))
        self._deadline = min(self._deadline, time.monotonic() + self._settings.failover_timeout)
        while not (chosen := self._router.choose(request, self._placement, self._is_eligible)):
            if not self._context.accepted.is_set():
                codes = {refusal.code for refusal in self._refusals.values()}
                if grpc.StatusCode.RESOURCE_EXHAUSTED in codes:
                    raise OverloadedError
                raise self._last_refusal() or self._no_eligible_worker_error()
            if time.monotonic() >= self._deadline:
                raise UnavailableError(
                    f"The decode worker {self.worker} was lost, and no other took over within "
                    f"{self._settings.failover_timeout:g} s.{self._mismatches()}"
                )
            await asyncio.sleep(_RETRY_SECONDS)
            self._refusals.clear()
        return chosen

    def _is_eligible(self, worker: WorkerStatus) -> bool:
        return worker.id not in self._refusals and self._mismatch(worker) is None

    def _mismatch(self, worker: WorkerStatus) -> str | None:
        """Why the worker could not give this reply, however idle it is."""
        request = self._request
        length = len(request.prompt) + request.max_tokens
        if worker.context_length < length:
            return f"holds {worker.context_length} tokens, and the reply may need {length}"
        if len(self._output) < request.min_tokens and not worker.supports_min_tokens:
            return "is too old for min_tokens"
        if self._source and not same_weights(worker, self._source):
            return "has other weights"
        return None

    def _mismatches(self) -> str:
        causes = {worker.id: self._mismatch(worker) for worker in self._router.workers("decode")}
        return "".join(f" {worker} {cause}." for worker, cause in causes.items() if cause)

    def _no_eligible_worker_error(self) -> UnavailableError:
        if mismatches := self._mismatches():
            return UnavailableError(f"No decode worker can serve this request.{mismatches}")
        return self._router.no_worker_error()

    @contextmanager
    def _attempt(self, decode: Replica, prefill: Replica | None) -> Iterator[Attempt]:
        self.worker = decode.status.id
        self.dp_rank = decode.dp_rank
        self._prefill = prefill
        self._placement.decode = self.worker
        self._placement.dp_rank = self.dp_rank
        self._placement.prefill = prefill.status.id if prefill else None
        # A fresh id, so that nothing from an earlier attempt can pass for this one's.
        self._attempts += 1
        attempt_id = f"{self._attempts}-{self._request.id}"
        message = wire.request_to_wire(
            replace(self._request, id=attempt_id, output=tuple(self._output)),
            _as_peer(prefill) if prefill else None,
        )
        message.dp_rank = decode.dp_rank
        workers = [each.status for each in (decode, prefill) if each]
        if message.caller.cache_salt and not all(worker.supports_caller for worker in workers):
            message.switches.prefix_cache = False  # or callers would share its pages
        message.admitted = self._context.accepted.is_set()
        with self._tracing.call("attempt", self._context.span) as span:
            span.set_attributes({"baton.worker": self.worker, "baton.resumed": len(self._output)})
            attempt = decode.client.attempt(message, trace_metadata(span), self)
            if prefill:
                prefill.client.own_load[prefill.dp_rank] += 1
            try:
                yield attempt
            except AttemptError as error:
                mark_failed(span, error.code.name)
                raise
            finally:
                attempt.end()
                self.prefilled()

    async def _handle_failure(
        self, error: AttemptError, decode: Replica, was_accepted: bool
    ) -> None:
        """Returns if another attempt is in order."""
        if error.code is grpc.StatusCode.INVALID_ARGUMENT:
            raise RequestError(str(error)) from None
        if error.code is grpc.StatusCode.DATA_LOSS:
            raise ModelError(str(error)) from None
        if error.code is grpc.StatusCode.ABORTED:
            raise AbortedError from None
        worker = decode.status
        self._refusals[worker.id] = error
        if not worker.draining and (was_accepted or await _is_lost(decode, error)):
            self._losses.count(was_accepted=was_accepted)
        if self._losses.are_too_many:
            raise UnavailableError(
                f"This request has lost {self._losses.total} decode worker(s), and may be the "
                f"cause. The last was {worker.id}: {error}."
            ) from None
        if was_accepted:
            log.info("%r fails over from %s: %s", self._context.request_id, worker.id, error)
            self.failovers += 1
            self._context.count_failover()

    def _last_refusal(self) -> UnavailableError | None:
        if not self._refusals:
            return None
        worker = next(reversed(self._refusals))
        cause = self._refusals[worker]
        return UnavailableError(f"The decode worker {worker} cannot serve it: {cause}.")


def _as_peer(prefill: Replica) -> PrefillPeer:
    return PrefillPeer(
        id=prefill.status.id, address=prefill.status.address, dp_rank=prefill.dp_rank
    )


async def _is_lost(decode: Replica, error: AttemptError) -> bool:
    """A worker that only refused the request still answers."""
    return error.code is grpc.StatusCode.UNAVAILABLE and not await decode.client.state.probe()
