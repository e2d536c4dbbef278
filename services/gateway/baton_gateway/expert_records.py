"""Starts, stops and sums the workers' records of their experts' tokens."""

import asyncio
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import grpc
import msgspec

from baton_core.errors import RequestError
from baton_core.expert_counts import Counts, SavedCounts, add_counts
from baton_core.rpc import cause_of
from baton_core.settings import Settings
from baton_gateway.errors import UnavailableError
from baton_gateway.routing.router import Router
from baton_gateway.routing.worker_state import WorkerState
from baton_proto.v1.experts_pb2 import ExpertRecord, RecordRequest
from baton_proto.v1.experts_pb2_grpc import ExpertsStub

log = logging.getLogger(__name__)

Method = Literal["StartRecord", "StopRecord", "DumpRecord"]

# A worker that was started without counting, and one of a release that cannot count.
_CANNOT_COUNT = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


@dataclass(frozen=True)
class _Failure:
    cause: str
    cannot_count: bool = False


@dataclass
class Answers:
    workers: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # one for each worker that failed
    records: dict[str, list[ExpertRecord]] = field(default_factory=dict)  # by role


class ExpertRecords:
    def __init__(self, settings: Settings, router: Router) -> None:
        self._settings = settings
        self._router = router
        self._dumping = asyncio.Lock()  # each dump holds every worker's counts, and takes a thread

    async def call_all(self, method: Method) -> Answers:
        """Raises only if no worker did it, since the others' counts are still worth having."""
        states = sorted(self._router.states(), key=lambda state: state.status.id)
        replies = await asyncio.gather(*(self._call(state, method) for state in states))
        answers = Answers()
        may_count = not states
        for state, reply in zip(states, replies, strict=True):
            if isinstance(reply, ExpertRecord):
                answers.workers.append(state.status.id)
                answers.records.setdefault(state.status.role, []).append(reply)
            else:
                answers.warnings.append(f"{state.status.id} is left out: {reply.cause}.")
                may_count |= not reply.cannot_count
        if answers.workers:
            return answers
        message = " ".join(["No worker has a record of its experts.", *answers.warnings])
        raise UnavailableError(message) if may_count else RequestError(message)

    async def dump(self) -> bytes:
        """The file that `--init-expert-location` reads."""
        async with self._dumping:
            answers = await self.call_all("DumpRecord")
            return await asyncio.to_thread(self._sum_and_save, answers)

    async def _call(self, state: WorkerState, method: Method) -> ExpertRecord | _Failure:
        async def call() -> ExpertRecord | _Failure:
            rpc = getattr(ExpertsStub(state.channel), method)
            timeout = self._settings.watchdog_timeout  # the worker first finishes its step
            try:
                record: ExpertRecord = await rpc(
                    RecordRequest(), timeout=timeout, metadata=state.metadata
                )
            except grpc.aio.AioRpcError as error:
                return _Failure(cause_of(error), cannot_count=error.code() in _CANNOT_COUNT)
            return record

        return await state.unless_departed(call) or _Failure("it left the mesh")

    def _sum_and_save(self, answers: Answers) -> bytes:
        by_role = {role: add_counts(map(_counts_of, own)) for role, own in answers.records.items()}
        saved = SavedCounts(
            model=self._settings.model_name,
            workers=answers.workers,
            warnings=answers.warnings,
            logical_count=add_counts(by_role.values()),
            logical_count_by_role=by_role,
        )
        if not any(map(any, saved.logical_count)):
            saved.warnings.append("No tokens were recorded. Send requests while the record runs.")
        elif folder := self._settings.expert_distribution_recorder_dir:
            try:
                _save(msgspec.json.encode(saved), folder)
            except OSError as error:
                log.warning("the experts' counts were not saved in %s: %s", folder, error.strerror)
                saved.warnings.append(f"The gateway could not save its copy: {error.strerror}.")
        return msgspec.json.encode(saved)


def _counts_of(record: ExpertRecord) -> Counts:
    return [list(layer.tokens) for layer in record.layers]


def _save(content: bytes, folder: Path) -> None:
    path = folder / f"expert_distribution_recorder_{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    log.info("saved the experts' counts in %s", path)
