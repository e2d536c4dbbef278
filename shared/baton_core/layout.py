"""How the ranks of one worker divide its work."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["prefill", "decode"]


@dataclass(frozen=True, slots=True)
class Layout:
    """Ranks form a [dp_size, cp_size, head_shards] grid, numbered in that order.

    Each data-parallel replica has its own requests and cache. Within one, context-parallel ranks
    split the tokens and the rest split the attention heads. Experts are spread over all ranks.
    """

    ranks: int = 1
    dp_size: int = 1
    cp_size: int = 1

    @property
    def replica_size(self) -> int:
        return self.ranks // self.dp_size

    @property
    def head_shards(self) -> int:
        return self.replica_size // self.cp_size

    def replica_of(self, rank: int) -> int:
        return rank // self.replica_size

    def replica_ranks(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def context_ranks(self, rank: int) -> range:
        """The ranks that hold the same heads as `rank`, for other tokens."""
        replica = self.replica_ranks(self.replica_of(rank))
        return replica[rank % self.head_shards :: self.head_shards]

    def head_ranks(self, rank: int) -> range:
        """The ranks that hold the same tokens as `rank`, for other heads."""
        first = rank - rank % self.head_shards
        return range(first, first + self.head_shards)

    def shard_sizes(self, tokens: list[int]) -> list[int]:
        """Each rank's count, once each replica shards its tokens by context and then by heads."""
        return [
            len(range(count)[context :: self.cp_size][shard :: self.head_shards])
            for count in tokens
            for context in range(self.cp_size)
            for shard in range(self.head_shards)
        ]

    def heads_of(self, rank: int, heads: int) -> range:
        """Which of `heads` a rank holds. With fewer heads than shards, neighbours share one."""
        first = rank % self.head_shards * heads // self.head_shards
        return range(first, first + max(heads // self.head_shards, 1))
