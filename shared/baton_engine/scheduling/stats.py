"""A worker's totals since it started, which all its schedulers add to."""

from bisect import bisect_left
from dataclasses import dataclass, field

QUEUE_BOUNDS = (0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)  # in seconds


@dataclass
class SchedulerStats:
    draft_tokens: int = 0
    accepted_tokens: int = 0
    verify_steps: int = 0
    preemptions: int = 0
    computed_tokens: int = 0  # of prompts
    tier_hit_tokens: dict[str, int] = field(default_factory=lambda: {"device": 0})
    queue_seconds: float = 0
    queue_counts: list[int] = field(default_factory=lambda: [0] * (len(QUEUE_BOUNDS) + 1))

    def add_queue_time(self, seconds: float) -> None:
        self.queue_seconds += seconds
        self.queue_counts[bisect_left(QUEUE_BOUNDS, seconds)] += 1
