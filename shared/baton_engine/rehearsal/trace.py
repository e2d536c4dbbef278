"""What one rank asked of its device and of the other ranks, during some stretch of work."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch

from baton_kernels.gpu.variants import Variant


class RehearsalError(Exception):
    """What would crash or hang on real GPUs."""


@dataclass(frozen=True, slots=True)
class Collective:
    kind: Literal["all-gather", "all-reduce", "all-to-all"]
    members: range
    rank: int  # within the members
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    sent: tuple[int, ...]  # rows, for each member
    received: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """Leaving or arriving, whichever is more. A rank's rows for itself do not travel."""
        rows = max(sum(counts) - counts[self.rank] for counts in (self.sent, self.received))
        nbytes = rows * torch.Size(self.row_shape).numel() * self.dtype.itemsize
        # A ring moves one member's part of the tensor twice, and not the whole once.
        return 2 * nbytes // len(self.members) if self.kind == "all-reduce" else nbytes

    def rows_leaving_node(self, node_size: int) -> int:
        node = self.members[self.rank] // node_size
        counts = zip(self.members, self.sent, strict=True)
        return sum(rows for member, rows in counts if member // node_size != node)

    def pairs_with(self, other: "Collective") -> bool:
        return (
            (self.kind, self.members) == (other.kind, other.members)
            and (self.dtype, self.row_shape) == (other.dtype, other.row_shape)
            and self.sent[other.rank] == other.received[self.rank]
        )


@dataclass
class Trace:
    triton_launches: Counter[Variant] = field(default_factory=Counter)
    torch_launches: int = 0
    collectives: list[Collective] = field(default_factory=list)
    peak_bytes: int = 0  # above what was allocated at the start
    graphs: int = 0  # replayed

    @property
    def launches(self) -> int:
        return self.triton_launches.total() + self.torch_launches

    @property
    def collective_bytes(self) -> int:
        return sum(collective.nbytes for collective in self.collectives)

    def replay(self, graph: "Trace") -> None:
        self.triton_launches += graph.triton_launches
        self.torch_launches += graph.torch_launches
        self.collectives += graph.collectives
        self.peak_bytes = max(self.peak_bytes, graph.peak_bytes)
        self.graphs += 1
