"""Who a rank works with. One `Topology` goes to the model, the draft layer and the hand-off."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_core.layout import Layout
from baton_engine.distributed.devices import Marker, download


class Group:
    """Ranks that exchange tensors. A subclass supplies the three collectives; the rest follows.

    All but `all_reduce_` only move data, so their results cannot depend on the number of ranks.
    Unconnected, a group still knows its shards, which is all that memory planning needs.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        # What the thread does in place of blocking on its device. It may return early.
        self.while_waiting: Callable[[Marker], None] = lambda marker: None

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked. All must have the same shape."""
        raise NotImplementedError

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send the next `sent[r]` rows of x to rank r; return the rows received, in rank order."""
        raise NotImplementedError

    def all_reduce_(self, x: Tensor) -> Tensor:
        """Sum contiguous x over the ranks, in place and in no stated order."""
        raise NotImplementedError

    def gather_to_host(self, x: Tensor) -> Tensor:
        """`all_gather`, and then a wait for the device."""
        gathered = download(self.all_gather(x))
        marker = Marker(x.device)
        self.while_waiting(marker)
        marker.wait()
        return gathered

    def concatenate(self, x: Tensor, counts: list[int]) -> Tensor:
        """Every rank's rows in turn, given how many each has."""
        if not any(counts):
            return x
        if len(set(counts)) == 1:
            return self.all_gather(x).flatten(0, 1)
        return self.all_to_all(torch.cat([x] * self.size), [len(x)] * self.size, counts)

    def shard_rows(self, x: Tensor) -> Tensor:
        """This rank's rows, round-robin."""
        return x if self.size == 1 else x[self.rank :: self.size].contiguous()

    def gather_rows(self, x: Tensor, rows: int) -> Tensor:
        """The inverse of `shard_rows`: all `rows` rows, in order."""
        if self.size == 1 or rows == 0:
            return x
        padding = x.new_zeros(-(-rows // self.size) - len(x), *x.shape[1:])
        shards = self.all_gather(torch.cat([x, padding]))  # [ranks, rows of each, ...]
        return shards.transpose(0, 1).flatten(0, 1)[:rows]

    def shard_range(self, total: int) -> range:
        """This rank's contiguous part of `total` things. The last ranks may get fewer."""
        each = -(-total // self.size)
        return range(total)[self.rank * each : (self.rank + 1) * each]

    def gather_columns(self, x: Tensor, columns: int) -> Tensor:
        """All `columns` columns, from each rank's `shard_range` of them."""
        if self.size == 1:
            return x
        if len(x) == 0:
            return x.new_empty(0, columns)
        padded = pad(x, (0, -(-columns // self.size) - x.shape[1]))
        shards = self.all_gather(padded)  # [ranks, rows, columns of each]
        return shards.transpose(0, 1).flatten(1)[:, :columns].contiguous()

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        """Send `messages[r]` to rank r, and return what each rank sent here."""
        sent = [len(message) for message in messages]
        received = self.all_gather(torch.tensor(sent))[:, self.rank].tolist()
        joined = bytearray(b"".join(messages) + b"\0")  # frombuffer refuses an empty buffer
        data = self.all_to_all(torch.frombuffer(joined, dtype=torch.uint8)[:-1], sent, received)
        return [part.numpy().tobytes() for part in data.split(received)]


@dataclass(frozen=True)
class Topology:
    layout: Layout
    world: Group  # all ranks of the worker; they split the experts
    replica: Group  # the ranks that serve the same requests; they split the vocabulary
    context: Group  # within a replica, the ranks that split the tokens
    heads: Group  # within a replica, the ranks that split the heads and the dense layers
    node: Group  # the worker's ranks on this node
    across_nodes: Group  # the rank in this one's place on each node
    all_reduces: bool  # whether row-parallel layers sum over `heads`, which rounds by the layout

    @classmethod
    def build(
        cls,
        layout: Layout,
        rank: int,
        connect: Callable[[range], Group] | None = None,
        *,
        nodes: int = 1,
        all_reduces: bool = False,
    ) -> Self:
        """`connect` joins this rank to the given ranks; without it, the groups are unconnected."""
        node_size = layout.ranks // nodes
        place = rank % node_size

        @cache
        def group(members: range) -> Group:
            if connect is None or len(members) == 1:
                return Group(members.index(rank), len(members))
            return connect(members)

        return cls(
            layout,
            world=group(range(layout.ranks)),
            replica=group(layout.replica_ranks(layout.replica_of(rank))),
            context=group(layout.context_ranks(rank)),
            heads=group(layout.head_ranks(rank)),
            node=group(range(rank - place, rank - place + node_size)),
            across_nodes=group(range(place, layout.ranks, node_size)),
            all_reduces=all_reduces,
        )

    @property
    def rank(self) -> int:
        return self.world.rank

    def heads_of(self, heads: int) -> range:
        return self.layout.heads_of(self.rank, heads)

    def sum_terms(self, term: Tensor) -> Tensor:
        """The result of a row-parallel layer, from this rank's `term` of it."""
        if self.all_reduces and self.heads.size > 1 and len(term):
            return self.heads.all_reduce_(term.contiguous())
        return term
