"""Passes an operator's controls to every worker of the mesh."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from baton_core.errors import AbortedError, RequestError
from baton_core.generation import Tier
from baton_core.rpc import cause_of
from baton_gateway.errors import NotFoundError, UnavailableError
from baton_gateway.gateway import Gateway
from baton_gateway.routing.worker_state import WorkerState
from baton_gateway.tenant import Tenant
from baton_proto.v1.control_pb2 import (
    ControlRequest,
    FlushRequest,
    ProfileRequest,
    RequestFilter,
    RequestInfo,
)
from baton_proto.v1.control_pb2_grpc import ControlStub

Json = dict[str, Any]
_Failure = tuple[grpc.StatusCode, str]

_QUICK_SECONDS = 5  # for a call that does not wait for a step
_REPLY_PREFIX = re.compile(r"^(chatcmpl-|cmpl-|msg_)")


@dataclass
class _Answers:
    replies: dict[str, Any] = field(default_factory=dict)  # by worker
    failures: dict[str, _Failure] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        return [f"{worker}: {cause}." for worker, (_, cause) in self.failures.items()]

    def check(self, outcome: str) -> None:
        """Raises unless every worker did it. The others have done it all the same."""
        if self.failures:
            message = " ".join([f"Not every worker has {outcome}.", *self.warnings])
            codes = {code for code, _ in self.failures.values()}
            is_misuse = codes == {grpc.StatusCode.FAILED_PRECONDITION}
            raise RequestError(message) if is_misuse else UnavailableError(message)


class Controls:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._step_seconds = gateway.settings.watchdog_timeout

    async def flush(self, tiers: Sequence[Tier]) -> Json:
        """Disks go last, so that no worker writes a shared folder again from its own memory."""
        in_memory: list[Tier] = [tier for tier in tiers if tier != "disk"]
        on_disk: list[Tier] = [tier for tier in tiers if tier == "disk"]
        failures: dict[str, _Failure] = {}
        for some in filter(None, (in_memory, on_disk)):
            answers = await self._call("FlushCache", FlushRequest(tiers=some), self._step_seconds)
            failures |= answers.failures
        _Answers(failures=failures).check("flushed its cache")
        return {"success": True, "workers": list(answers.replies), "tiers": list(tiers)}

    async def list_requests(self) -> Json:
        answers = await self._call("ListRequests", RequestFilter(), _QUICK_SECONDS)
        requests = [
            _describe(request) | {"worker": worker}
            for worker, reply in answers.replies.items()
            for request in reply.requests
        ]
        return {"requests": requests, "warnings": answers.warnings}

    async def abort(self, request_ids: list[str] | None, tenant: Tenant) -> Json:
        """Those requests, or else all. Another tenant's is not found, as if it did not exist."""
        owner = None if self._gateway.keys.may_control(tenant) else tenant.id or ""
        ids = {spelling for each in request_ids or () for spelling in _spellings(each)}
        aborted = self._abort_here(ids, owner)
        decoders = [each for each in self._gateway.router.states() if each.status.role == "decode"]
        wanted = RequestFilter(request_ids=ids, owner=owner)
        answers = await self._call("Abort", wanted, _QUICK_SECONDS, decoders)
        replies = answers.replies.values()
        aborted |= {request.request_id for reply in replies for request in reply.requests}
        return {"aborted": sorted(aborted), "warnings": answers.warnings}

    async def drain(self, worker: str) -> Json:
        states = [state for state in self._gateway.router.states() if state.status.id == worker]
        if not states:
            raise NotFoundError(f"There is no worker {worker[:64]!r}; /workers lists them.")
        (await self._call("Drain", ControlRequest(), _QUICK_SECONDS, states)).check(
            "begun to drain"
        )
        return {"id": worker, "draining": True}

    async def start_profile(self, steps: int) -> Json:
        answers = await self._call("StartProfile", ProfileRequest(steps=steps), self._step_seconds)
        answers.check("started a profile")
        return {"workers": list(answers.replies)}

    async def stop_profile(self) -> Json:
        answers = await self._call("StopProfile", ControlRequest(), self._step_seconds)
        if not answers.replies:
            answers.check("saved a profile")
        files = {worker: list(reply.files) for worker, reply in answers.replies.items()}
        return {"files": files, "warnings": answers.warnings}

    def _abort_here(self, ids: set[str], owner: str | None) -> set[str]:
        """This gateway's own requests may not be at a worker just now."""
        aborted = set()
        for context in self._gateway.in_flight:
            is_meant = not ids or context.request_id in ids or context.id in ids
            if is_meant and context.unfinished and owner in (None, context.caller.owner):
                context.interrupt(AbortedError())
                aborted.add(context.request_id)
        return aborted

    async def _call(
        self,
        method: str,
        request: Message,
        seconds: float,
        states: Sequence[WorkerState] | None = None,
    ) -> _Answers:
        answers = _Answers()

        async def call(state: WorkerState) -> None:
            rpc = getattr(ControlStub(state.channel), method)
            try:
                reply = await rpc(request, timeout=seconds, metadata=state.metadata)
                answers.replies[state.status.id] = reply
            except grpc.aio.AioRpcError as error:
                answers.failures[state.status.id] = error.code(), cause_of(error)

        chosen = self._gateway.router.states() if states is None else states
        await asyncio.gather(*(each.unless_departed(partial(call, each)) for each in chosen))
        for worker in {each.status.id for each in chosen} - answers.replies.keys():
            answers.failures.setdefault(worker, (grpc.StatusCode.UNAVAILABLE, "it left the mesh"))
        return answers


def _spellings(request_id: str) -> list[str]:
    """The id of a reply may stand for that of its request."""
    return [request_id, _REPLY_PREFIX.sub("", request_id)]


def _describe(request: RequestInfo) -> Json:
    return {name: getattr(request, name) for name in request.DESCRIPTOR.fields_by_name}
