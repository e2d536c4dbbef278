"""Picks the workers for a sequence, down to the replica, by cached prefix and by load."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from math import inf

from baton_core.discovery import Discovery
from baton_core.layout import Role
from baton_core.members import Member
from baton_core.prefixes import page_keys, short_key
from baton_gateway.errors import UnavailableError
from baton_gateway.routing.lines import Line
from baton_proto.v1.worker_pb2 import WorkerStatus

_TOKENS_PER_REQUEST = 24  # a request more on a replica weighs as much as this many uncached tokens
_LOPSIDED = 8  # or a popular prefix would draw every request to the one replica that has it
_SILENT_BEATS = 3  # a worker that has missed more is about to be dropped


@dataclass(slots=True)
class Placement:
    """Where a prompt was last computed. Each generation updates it."""

    decode: str | None = None
    dp_rank: int | None = None
    prefill: str | None = None


@dataclass(frozen=True, slots=True)
class Target:
    line: Line
    replica: int
    load: int

    @property
    def status(self) -> WorkerStatus:
        return self.line.member.status

    @property
    def would_queue(self) -> bool:
        return 0 < self.status.max_running <= self.load * self.status.dp_size


class Router:
    def __init__(self, model_name: str, discovery: Discovery, awaited: int = 0) -> None:
        self.roles_seen: set[str] = set()  # since this gateway started
        self._model_name = model_name
        self._awaited = awaited
        self._discovery = discovery
        self._lines: dict[str, Line] = {}
        discovery.on_heartbeat, discovery.on_departure = self._hear, self._part_with

    def workers(self, role: Role) -> list[WorkerStatus]:
        """Those that take requests, as their last heartbeats describe them."""
        return [line.member.status for line in self._open_lines(role)]

    async def probe(self, role: Role | None = None) -> list[WorkerStatus]:
        """Those that answer, as they describe themselves now."""
        members = [line.member for line in self._lines.values()]
        asked = [member.probe() for member in members if role in (None, member.status.role)]
        return [status for status in await asyncio.gather(*asked) if status]

    async def check_health(self) -> None:
        """Raises unless a request would be served, by the whole mesh if it is just starting."""
        answers = [
            asyncio.ensure_future(line.member.probe()) for line in self._open_lines("decode")
        ]
        for answer in asyncio.as_completed(answers):  # a frozen worker must not slow the check
            if (status := await answer) and not status.draining:
                break
        else:
            raise self.no_worker()
        if (seen := len(self._lines)) < self._awaited:
            raise UnavailableError(f"{seen} of {self._awaited} workers have started.")
        self._awaited = 0

    def context_length(self) -> int | None:
        """What every decode worker can hold, if there is one."""
        return min((worker.context_length for worker in self.workers("decode")), default=None)

    def capacity(self) -> float:
        """How many sequences the decode workers take, running or queued."""
        workers = self.workers("decode")
        return sum(worker.max_running + worker.max_queued or inf for worker in workers) or inf

    def choose(
        self, tokens: list[int], home: Placement, suits: Callable[[WorkerStatus], bool]
    ) -> tuple[Target, Target | None] | None:
        """A decode worker that `suits`, and a prefill worker for it if there is one."""

        @cache
        def keys(page_size: int, lookahead: int) -> list[int]:
            return (
                list(map(short_key, page_keys(tokens, page_size, lookahead))) if page_size else []
            )

        decoders = (line for line in self._open_lines("decode") if suits(line.member.status))
        if (decode := _best(decoders, keys, home.decode, home.dp_rank)) is None:
            return None
        partners = (
            line
            for line in self._open_lines("prefill")
            if _may_pair(line.member.status, decode.status)
        )
        return decode, _best(partners, keys, home.prefill, None)

    def no_worker(self) -> UnavailableError:
        models = {member.status.model for member in self._discovery.members.values()}
        others = sorted(models - {self._model_name})
        hint = f" Other workers serve {', '.join(others)}." if others else ""
        return UnavailableError(f"No decode worker for {self._model_name} is up.{hint}")

    def _open_lines(self, role: Role) -> list[Line]:
        return [
            line
            for line in self._lines.values()
            if line.member.status.role == role
            and not (line.member.is_suspect or line.member.status.draining)
        ]

    def _hear(self, member: Member) -> None:
        if member.status.model == self._model_name:
            self.roles_seen.add(member.status.role)
            if member.status.id not in self._lines:
                self._lines[member.status.id] = Line(member)
            self._lines[member.status.id].hear_heartbeat()

    def _part_with(self, member: Member) -> None:
        if line := self._lines.pop(member.status.id, None):
            line.drop("it left the mesh, or fell silent")


def same_weights(one: WorkerStatus, other: WorkerStatus) -> bool:
    """A worker of release 0.1.0 gives only `checkpoint`, the digest of a sample."""
    if one.weights_digest and other.weights_digest:
        return one.weights_digest == other.weights_digest
    return one.checkpoint == other.checkpoint


def _may_pair(prefill: WorkerStatus, decode: WorkerStatus) -> bool:
    return same_weights(prefill, decode) and prefill.id not in decode.refused_peers


def _best(
    lines: Iterable[Line],
    keys: Callable[[int, int], list[int]],
    home: str | None,
    home_replica: int | None,
) -> Target | None:
    targets = [Target(line, *each) for line in lines for each in enumerate(line.loads())]
    if len(targets) < 2:
        return next(iter(targets), None)
    lightest = min(target.load for target in targets)

    def cost(target: Target) -> tuple[bool, bool, bool, bool, int]:
        status = target.status
        is_home = status.id == home and home_replica in (None, target.replica)
        own_keys = keys(status.page_size, status.key_lookahead)
        cached = target.line.member.cache.leading(target.replica, own_keys) * status.page_size
        return (
            target.line.member.missed_beats > _SILENT_BEATS,
            target.would_queue,
            not is_home,
            target.load > 2 * lightest + _LOPSIDED,
            target.load * _TOKENS_PER_REQUEST - cached,
        )

    random.shuffle(targets)  # or every gateway would break a tie the same way
    return min(targets, key=cost)
