"""Picks the workers for a sequence, down to the replica, by cached prefix and by load."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from math import inf

from baton_core.generation import GenerationRequest, Tier
from baton_core.layout import Role
from baton_core.prefixes import page_keys, root_key, short_key
from baton_gateway.errors import UnavailableError
from baton_gateway.routing.discovery import Discovery
from baton_gateway.routing.worker_client import WorkerClient
from baton_gateway.routing.worker_state import WorkerState
from baton_proto.v1.worker_pb2 import WorkerStatus

_TOKENS_PER_REQUEST = 24  # a request more on a replica weighs as much as this many uncached tokens
# A replica this far above twice the lightest load is passed over. Otherwise a popular prefix would
# draw every request to the one replica that has it.
_IMBALANCE_REQUESTS = 8
_MISSED_HEARTBEATS = 3  # a worker that has missed more is about to be dropped
_HIT_WORTH: dict[Tier, float] = {"device": 1, "host": 0.9, "disk": 0.7}  # restoring takes time

_Keys = Callable[[int, int], list[int]]  # a sequence's, for a page size and a lookahead


@dataclass(slots=True)
class Placement:
    """Where a prompt was last computed. Each generation updates it."""

    decode: str | None = None
    dp_rank: int | None = None
    prefill: str | None = None


@dataclass(frozen=True, slots=True)
class Replica:
    client: WorkerClient
    dp_rank: int
    load: int

    @property
    def status(self) -> WorkerStatus:
        return self.client.state.status

    @property
    def would_queue(self) -> bool:
        return self.status.max_running <= self.load * self.status.dp_size

    def cached_tokens(self, keys: _Keys) -> dict[Tier, int]:
        """What each tier adds to the prefix that the faster ones hold."""
        status = self.status
        rest = keys(status.page_size, status.key_lookahead)
        tier_rank = self.dp_rank - self.dp_rank % max(status.host_tier_replicas, 1)
        tokens = {}
        for tier in _HIT_WORTH:
            holder = self.dp_rank if tier == "device" else tier_rank
            pages = self.client.state.cache.leading(holder, rest, tier)
            tokens[tier] = pages * status.page_size
            rest = rest[pages:]
        return tokens


class Router:
    def __init__(self, model_name: str, discovery: Discovery, awaited: int = 0) -> None:
        self.roles_seen: set[str] = set()  # since this gateway started
        self._model_name = model_name
        self._awaited = awaited
        self._discovery = discovery
        self._clients: dict[str, WorkerClient] = {}
        discovery.on_heartbeat = self._handle_heartbeat
        discovery.on_departure = self._remove_worker

    def workers(self, role: Role) -> list[WorkerStatus]:
        """Those that take requests, as their last heartbeats describe them."""
        return [client.state.status for client in self._available_clients(role)]

    def states(self) -> list[WorkerState]:
        """Every worker of this model, even one that is draining or does not answer."""
        return [client.state for client in self._clients.values()]

    async def probe(self, role: Role | None = None) -> list[WorkerStatus]:
        """Those that answer, as they describe themselves now."""
        asked = [state.probe() for state in self.states() if role in (None, state.status.role)]
        return [status for status in await asyncio.gather(*asked) if status]

    async def check_health(self) -> None:
        """Raises unless a request would be served, by the whole mesh if it is just starting."""
        answers = [
            asyncio.ensure_future(client.state.probe())
            for client in self._available_clients("decode")
        ]
        for answer in asyncio.as_completed(answers):  # a frozen worker must not slow the check
            if (status := await answer) and not status.draining:
                break
        else:
            raise self.no_worker_error()
        if (seen := len(self._clients)) < self._awaited:
            raise UnavailableError(f"{seen} of {self._awaited} workers have started.")
        self._awaited = 0

    def context_length(self) -> int | None:
        """What every decode worker can hold, if there is one."""
        return min((worker.context_length for worker in self.workers("decode")), default=None)

    def capacity(self) -> float:
        """How many sequences the decode workers take, running or queued. With none up, the
        request is refused later, with that as the cause."""
        workers = self.workers("decode")
        return sum(worker.max_running + worker.max_queued for worker in workers) or inf

    def choose(
        self,
        request: GenerationRequest,
        affinity: Placement,
        is_eligible: Callable[[WorkerStatus], bool],
    ) -> tuple[Replica, Replica | None] | None:
        """A decode worker that `is_eligible`, and a prefill worker for it if one would help."""
        reuses_pages = request.switches.prefix_cache and request.prompt_logprobs is None
        tokens = [*request.prompt, *request.output] if reuses_pages else []
        root = root_key(request.caller.cache_salt)

        @cache
        def keys(page_size: int, lookahead: int) -> list[int]:
            return list(map(short_key, page_keys(tokens, page_size, lookahead, parent=root)))

        decoders = (
            client
            for client in self._available_clients("decode")
            if is_eligible(client.state.status)
        )
        if (decode := _best_replica(decoders, keys, affinity.decode, affinity.dp_rank)) is None:
            return None
        prefillers = (
            client
            for client in self._available_clients("prefill")
            if _may_pair(client.state.status, decode.status)
        )
        prefill = _best_replica(prefillers, keys, affinity.prefill, None)
        is_optional = request.switches.handoff is None
        if prefill and is_optional and _would_mostly_recompute(prefill, decode, keys, len(tokens)):
            return decode, None
        return decode, prefill

    def no_worker_error(self) -> UnavailableError:
        models = {state.status.model for state in self._discovery.workers.values()}
        others = sorted(models - {self._model_name})
        hint = f" Other workers serve {', '.join(others)}." if others else ""
        return UnavailableError(f"No decode worker for {self._model_name} is up.{hint}")

    def _available_clients(self, role: Role) -> list[WorkerClient]:
        return [
            client
            for client in self._clients.values()
            if client.state.status.role == role
            and not (client.state.is_suspect or client.state.status.draining)
        ]

    def _handle_heartbeat(self, state: WorkerState) -> None:
        if state.status.model == self._model_name:
            self.roles_seen.add(state.status.role)
            if state.status.id not in self._clients:
                self._clients[state.status.id] = WorkerClient(state)
            self._clients[state.status.id].handle_heartbeat()

    def _remove_worker(self, state: WorkerState) -> None:
        if client := self._clients.pop(state.status.id, None):
            client.fail_attempts("it left the mesh, or fell silent")


def same_weights(one: WorkerStatus, other: WorkerStatus) -> bool:
    """A worker of release 0.1.0 gives only `checkpoint`, the digest of a sample."""
    if one.weights_digest and other.weights_digest:
        return one.weights_digest == other.weights_digest
    return one.checkpoint == other.checkpoint


def _may_pair(prefill: WorkerStatus, decode: WorkerStatus) -> bool:
    return same_weights(prefill, decode) and prefill.id not in decode.refused_peers


def _would_mostly_recompute(prefill: Replica, decode: Replica, keys: _Keys, length: int) -> bool:
    """A prefill worker needs the whole prefix, such as the turns that `decode` generated.

    It reads those from disk if both have that tier, whose folder they are taken to share.
    """
    theirs = prefill.status.tier_capacity_bytes
    own = decode.status.tier_capacity_bytes
    if "host" not in own or ("disk" in own and "disk" in theirs):
        return False
    cached = sum(decode.cached_tokens(keys).values())
    recomputed = cached - sum(prefill.cached_tokens(keys).values())
    return recomputed > length - cached


def _best_replica(
    clients: Iterable[WorkerClient],
    keys: _Keys,
    affinity: str | None,
    affinity_dp_rank: int | None,
) -> Replica | None:
    replicas = [
        Replica(client, dp_rank, load)
        for client in clients
        for dp_rank, load in enumerate(client.loads())
    ]
    if len(replicas) < 2:
        return next(iter(replicas), None)
    lightest = min(replica.load for replica in replicas)

    def cost(replica: Replica) -> tuple[bool, bool, bool, bool, float]:
        status = replica.status
        has_affinity = status.id == affinity and affinity_dp_rank in (None, replica.dp_rank)
        hits = replica.cached_tokens(keys)
        cached = sum(_HIT_WORTH[tier] * tokens for tier, tokens in hits.items())
        return (
            replica.client.state.missed_heartbeats > _MISSED_HEARTBEATS,
            replica.would_queue,
            not has_affinity,
            replica.load > 2 * lightest + _IMBALANCE_REQUESTS,
            replica.load * _TOKENS_PER_REQUEST - cached,
        )

    random.shuffle(replicas)  # or every gateway would break a tie the same way
    return min(replicas, key=cost)
