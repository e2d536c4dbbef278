"""The gRPC service through which gateways pass an operator's controls to a worker."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

import grpc

from baton_core.errors import AbortedError
from baton_core.folders import cache_folder
from baton_core.generation import TIERS
from baton_core.process import Drain
from baton_core.rpc import Context
from baton_engine.scheduling.sequence import Sequence
from baton_engine.worker.engine import Engine
from baton_engine.worker.profiles import ProfileError
from baton_proto.v1 import control_pb2_grpc
from baton_proto.v1.control_pb2 import (
    ControlRequest,
    ControlResponse,
    FlushRequest,
    ProfileRequest,
    RequestFilter,
    RequestInfo,
    RequestList,
)


class ControlServicer(control_pb2_grpc.ControlServicer):
    def __init__(self, engine: Engine, worker: str, drain: Drain) -> None:
        self._engine = engine
        self._worker = worker
        self._drain = drain

    def add_to(self, server: grpc.aio.Server) -> None:
        control_pb2_grpc.add_ControlServicer_to_server(self, server)

    async def FlushCache(self, request: FlushRequest, context: Context) -> ControlResponse:
        await self._refuse_ordinary_key(context)
        if not set(request.tiers) <= set(TIERS):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the tiers are {TIERS}")
        tiers = self._engine.connector.tiers
        if "device" in request.tiers:
            for scheduler in self._engine.schedulers:
                scheduler.kv.withdraw_all()
        if tiers and "host" in request.tiers:
            tiers.flush_host()
        if tiers and "disk" in request.tiers:
            try:
                await tiers.flush_disk()
            except OSError as error:
                await context.abort(grpc.StatusCode.INTERNAL, f"its files remain: {error}")
        return ControlResponse()

    async def ListRequests(self, request: RequestFilter, context: Context) -> RequestList:
        await self._refuse_ordinary_key(context)
        return RequestList(requests=map(_describe, self._matching(request)))

    async def Abort(self, request: RequestFilter, context: Context) -> RequestList:
        if not request.owner:  # which only the holder of a key, or a gateway, can name
            await self._refuse_ordinary_key(context)
        aborted = RequestList()
        if self._engine.role == "decode":
            for sequence in list(self._matching(request)):
                aborted.requests.append(_describe(sequence))
                self._engine.schedulers[sequence.dp_rank].end(sequence, AbortedError())
        return aborted

    async def Drain(self, request: ControlRequest, context: Context) -> ControlResponse:
        await self._refuse_ordinary_key(context)
        self._drain.follow()
        return ControlResponse()

    async def StartProfile(self, request: ProfileRequest, context: Context) -> ControlResponse:
        await self._refuse_ordinary_key(context)
        folder = self._engine.settings.profile_dir or cache_folder("profiles")
        stem = folder.expanduser().absolute() / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{self._worker}"
        try:
            await self._engine.profiles.start(stem, max(request.steps, 0))
        except ProfileError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return ControlResponse()

    async def StopProfile(self, request: ControlRequest, context: Context) -> ControlResponse:
        await self._refuse_ordinary_key(context)
        try:
            return ControlResponse(files=await self._engine.profiles.stop())
        except ProfileError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _matching(self, wanted: RequestFilter) -> Iterator[Sequence]:
        ids = set(wanted.request_ids)
        for sequence in self._engine.sequences():
            is_owned = not wanted.HasField("owner") or sequence.caller.owner == wanted.owner
            if is_owned and (not ids or sequence.caller.request_id in ids):
                yield sequence

    async def _refuse_ordinary_key(self, context: Context) -> None:
        settings = self._engine.settings
        has_keys = settings.api_key or settings.api_keys_file
        if has_keys and settings.secret in (None, settings.api_key, *settings.api_keys):
            cause = (
                "it has keys, but no secret beyond them; give it --admin-api-key or --mesh-secret"
            )
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, cause)


def _describe(sequence: Sequence) -> RequestInfo:
    return RequestInfo(
        request_id=sequence.caller.request_id,
        tenant=sequence.caller.tenant,
        phase=sequence.phase.name.lower(),
        priority=sequence.caller.priority,
        prompt_tokens=len(sequence.tokens) - sequence.generated,
        output_tokens=sequence.generated,
        age_seconds=time.monotonic() - sequence.arrived_at,
    )
