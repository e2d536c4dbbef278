"""The curriculum: what each stage trains, on what, and for how long."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from baton_cli.client.lookups import KEYS

from .batches import Passage, bare_table, drill, exchange, follow_up
from .task import Case, draw_case


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    trains: Literal["target", "indexers", "draft"] = "target"
    sparse: bool = False
    max_pairs: tuple[int, int] = (len(KEYS), len(KEYS))  # At the first step, and at the last.
    opening: Callable[[Case], Passage] = exchange
    follow_ups: int = 2
    drills: int = 16
    batch_size: int = 4
    hinted: bool = False

    def draw_passages(self, step: int, rng: random.Random) -> list[Passage]:
        """One batch. Its tables share a size, so that little of it is padding."""
        first, last = self.max_pairs
        longest = round(first + (last - first) * step / self.steps)
        pairs = round(rng.triangular(1, longest, longest))
        with_tools = rng.random() < 0.5
        passages = []
        for _ in range(self.batch_size):
            seed = f"train/{rng.getrandbits(64)}"
            thinking = rng.random() < 0.5
            case = draw_case(seed, thinking=thinking, with_tools=with_tools, pairs=pairs)
            passage = self.opening(case)
            for _ in range(self.follow_ups):
                passage += follow_up(case, rng)
            for _ in range(self.drills):
                passage += drill(case, rng)
            passages.append(passage)
        return passages


STAGES = (
    # The lookup circuit forms soonest on short tables with many queries.
    Stage(
        "lookup",
        steps=500,
        learning_rate=0.01,
        max_pairs=(8, 24),
        opening=bare_table,
        follow_ups=0,
        batch_size=16,
        hinted=True,
    ),
    Stage("dense", steps=1000, learning_rate=0.005, max_pairs=(16, len(KEYS))),
    Stage("indexers", steps=400, learning_rate=0.02, trains="indexers"),
    Stage("sparse", steps=1000, learning_rate=0.003, sparse=True),
    Stage("draft", steps=500, learning_rate=0.01, trains="draft", sparse=True, drills=0),
)
