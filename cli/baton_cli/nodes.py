"""Which nodes run each worker of `baton serve`. Every node works out the same answer."""

from collections.abc import Callable
from dataclasses import dataclass

from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.settings import Settings


@dataclass(frozen=True)
class Assignment:
    role: Role
    ranks: int
    nodes: tuple[int, ...]  # in rising order; the first leads the worker

    @property
    def leader(self) -> int:
        return self.nodes[0]

    def ranks_on(self, node: int) -> int:
        return self.ranks // len(self.nodes) if node in self.nodes else 0

    def __str__(self) -> str:
        nodes = ", ".join(map(str, self.nodes))
        return f"{self.role} × {self.ranks} on node{'s' * (len(self.nodes) > 1)} {nodes}"


class _PrefillWorker(Settings):
    @property
    def roles(self) -> list[Role]:
        return ["prefill"]


class _DecodeWorker(Settings):
    @property
    def roles(self) -> list[Role]:
        return ["decode"]


def only_worker(settings: Settings, role: Role | None) -> Settings:
    """Settings under which one worker of that role has all the nodes. Its peers run elsewhere."""
    if role is None:
        return settings
    kind = _PrefillWorker if role == "prefill" else _DecodeWorker
    return kind.model_construct(settings.model_fields_set, **dict(settings))


def assign_nodes(settings: Settings, gpus: int = 0) -> list[Assignment]:
    """One for each of `settings.roles`, spanning as few nodes as it can.

    No node gets more than an even share of the ranks, since none knows the others' devices. It
    takes them to have as many `gpus` as it has.
    """
    nnodes = settings.nnodes
    one_node = settings.changed(nnodes=1)
    workers = [(role, one_node.layout(role).ranks) for role in settings.roles]
    # Workers can share a node's only GPU, but two ranks of one worker cannot.
    if gpus == 1 and all(ranks == nnodes for _, ranks in workers):
        return [Assignment(role, ranks, tuple(range(nnodes))) for role, ranks in workers]
    candidates = [
        _pack(workers, nnodes, preference=lambda free: 0),  # keeps each role together
        _pack(workers, nnodes, preference=lambda free: -free),
        _span_all(workers, nnodes),
    ]
    if possible := [each for each in candidates if each]:
        return min(possible, key=lambda each: sum(len(worker.nodes) for worker in each))
    sizes = " + ".join(str(ranks) for _, ranks in workers)
    raise StartupError(
        f"workers of {sizes} ranks cannot be spread evenly over --nnodes {nnodes}; "
        "change that or --tp-size"
    )


def launchers_meet(assignments: list[Assignment]) -> bool:
    """Whether they need to. Node 0 knows by itself where the workers that it leads listen."""
    return any(worker.leader > 0 for worker in assignments)


def _pack(
    workers: list[tuple[Role, int]], nnodes: int, preference: Callable[[int], int]
) -> list[Assignment] | None:
    """Largest first. `preference` sorts the nodes by their free devices."""
    share = -(-sum(ranks for _, ranks in workers) // nnodes)
    free = [share] * nnodes
    assigned = {}
    # Decode goes first among equals, beside the gateway, where it outlasts the loss of other nodes.
    order = sorted(range(len(workers)), key=lambda i: (-workers[i][1], workers[i][0] != "decode"))
    for index in order:
        role, ranks = workers[index]
        preferred = sorted(range(nnodes), key=lambda node: preference(free[node]))
        nodes = _fewest_nodes(ranks, preferred, free)
        if not nodes:
            return None
        for node in nodes:
            free[node] -= ranks // len(nodes)
        assigned[index] = Assignment(role, ranks, nodes)
    if share in free:  # a node would have nothing to run
        return None
    return [assigned[index] for index in range(len(workers))]


def _fewest_nodes(ranks: int, preferred: list[int], free: list[int]) -> tuple[int, ...]:
    for count in range(1, len(free) + 1):
        roomy = [node for node in preferred if free[node] * count >= ranks]
        if ranks % count == 0 and len(roomy) >= count:
            return tuple(sorted(roomy[:count]))
    return ()


def _span_all(workers: list[tuple[Role, int]], nnodes: int) -> list[Assignment] | None:
    if any(ranks % nnodes for _, ranks in workers):
        return None
    return [Assignment(role, ranks, tuple(range(nnodes))) for role, ranks in workers]
