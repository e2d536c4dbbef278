"""The figures of a benchmark, as they are saved and as a table."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from baton_cli.bench.loads import Load
from baton_cli.bench.traffic import Level, Traffic
from baton_cli.client.files import Stored
from baton_cli.client.reply import Reply
from baton_cli.client.terminal import columns
from baton_core.errors import StartupError

_ROUNDING = 0.01  # of the prompts' tokens; the table shows shares in whole percent


class Objective(BaseModel):
    """What a request must meet to count towards goodput."""

    ttft_ms: float
    tpot_ms: float

    def is_met_by(self, reply: Reply) -> bool:
        return (
            1000 * reply.first_token_seconds <= self.ttft_ms
            and 1000 * (reply.seconds_per_token or 0) <= self.tpot_ms
        )


class Milliseconds(BaseModel):
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Iterable[float | None]) -> Self | None:
        if not (values := [1000 * each for each in seconds if each is not None]):
            return None
        p50, p90, p99 = np.percentile(values, [50, 90, 99])
        return cls(mean=float(np.mean(values)), p50=p50, p90=p90, p99=p99)


class Point(BaseModel):
    level: Level
    seconds: float
    completed: int
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    good_requests_per_second: float
    output_tokens_per_second: float
    ttft_ms: Milliseconds | None  # to the first token
    itl_ms: Milliseconds | None  # between chunks, as a reader sees them
    tpot_ms: Milliseconds | None  # a request's mean for each token after the first
    latency_ms: Milliseconds | None  # to the last token
    # Files from earlier releases lack the rest.
    refused: int = 0  # the errors that were a 429
    missing_output_tokens: int | None = None  # by which replies ended early
    reusable_tokens: int | None = None  # the most that `cached_tokens` could be, for a trace
    too_long: int = 0  # for the context, and left out
    truncated: int = 0

    @classmethod
    def of(cls, level: Level, traffic: Traffic, objective: Objective) -> Self:
        replies = traffic.replies
        seconds = traffic.seconds
        output_tokens = sum(reply.length for reply in replies)
        return cls(
            level=level,
            seconds=seconds,
            completed=len(replies),
            errors=dict(Counter(traffic.errors).most_common()),
            prompt_tokens=sum(reply.prompt_tokens for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            output_tokens=output_tokens,
            requests_per_second=len(replies) / seconds,
            good_requests_per_second=sum(map(objective.is_met_by, replies)) / seconds,
            output_tokens_per_second=output_tokens / seconds,
            ttft_ms=Milliseconds.of(reply.first_token_seconds for reply in replies),
            itl_ms=Milliseconds.of(b - a for reply in replies for a, b in pairwise(reply.arrivals)),
            tpot_ms=Milliseconds.of(reply.seconds_per_token for reply in replies),
            latency_ms=Milliseconds.of(reply.arrivals[-1] - reply.sent for reply in replies),
            refused=traffic.refused,
            missing_output_tokens=traffic.missing_tokens,
            reusable_tokens=traffic.reusable_tokens,
            too_long=traffic.too_long,
            truncated=traffic.truncated,
        )

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def cells(self, load: Load) -> list[str]:
        cells = [
            str(self.level),
            _figure(self.output_tokens_per_second),
            _figure(self.requests_per_second),
            _figure(self.good_requests_per_second),
            *(
                "/".join(map(_figure, (times.p50, times.p90, times.p99))) if times else "-"
                for times in (self.ttft_ms, self.itl_ms)
            ),
            _figure(self.tpot_ms.p50) if self.tpot_ms else "-",
            self._share(self.cached_tokens),
        ]
        return [*cells, self._share(self.reusable_tokens)] if load.trace else cells

    def warnings(self, load: Load) -> Iterable[str]:
        total = self.completed + self.failed + self.too_long
        if self.failed:
            commonest = next(iter(self.errors))
            yield f"{self.failed} requests failed, of {total}. Most often: {commonest}"
        if self.refused:
            yield (
                "the figures leave out the refused requests, so they flatter the server. Lower "
                "the load, or raise the server's --max-queued-requests."
            )
        if self.too_long:
            yield f"{self.too_long} of {total} requests were left out, too long for the context."
        if self.truncated:
            yield f"{self.truncated} of {total} requests were truncated to fit the context."
        missing = self.missing_output_tokens
        if missing is None:
            missing = self.completed * load.output_tokens - self.output_tokens
        if missing > 0:
            mean = self.output_tokens / self.completed
            yield f"replies ended early, after {mean:.0f} tokens on average."
        if load.trace:
            yield from self._cache_warnings()

    def _cache_warnings(self) -> Iterable[str]:
        if self.reusable_tokens is None:
            yield "the server does not return token ids, so the reusable share is unknown."
        elif self.cached_tokens > self.reusable_tokens + _ROUNDING * self.prompt_tokens:
            yield "more was cached than the trace itself repeats, so the cache was already warm."
        elif self.reusable_tokens > _ROUNDING * self.prompt_tokens and not self.cached_tokens:
            yield "the server reported no cache hit. Some report them only if a flag says so."

    def _share(self, tokens: int | None) -> str:
        return "-" if tokens is None else f"{tokens / (self.prompt_tokens or 1):.0%}"


class Curve(BaseModel):
    """One server's points."""

    name: str
    url: str
    model: str
    api: str
    points: list[Point] = []


class Results(Stored):
    written_by = "baton bench"
    format: str = "baton-bench"
    version: int = 1
    load: Load
    objective: Objective
    seed: int
    servers: list[Curve]

    def include(self, earlier: "Results", path: Path) -> None:
        if not earlier.load.is_same_work(self.load) or earlier.objective != self.objective:
            raise StartupError(
                f"{path} measured other work ({earlier.load}; --max-ttft "
                f"{earlier.objective.ttft_ms:g}, --max-tpot {earlier.objective.tpot_ms:g})"
            )
        self.servers += [
            curve.model_copy(update={"name": f"{curve.name} ({path.stem})"})
            for curve in earlier.servers
        ]

    def __str__(self) -> str:
        head = ["server", "load", "tokens/s", "req/s", "goodput", "TTFT", "ITL", "TPOT", "cached"]
        legend = (
            "\nTimes are in ms: p50/p90/p99, and the median for TPOT. Goodput is req/s with "
            f"TTFT ≤ {self.objective.ttft_ms:g} and TPOT ≤ {self.objective.tpot_ms:g}."
        )
        if self.load.trace:
            head.append("reusable")
            legend += "\nReusable is the share of prompt tokens that a perfect cache would supply."
        rows = [
            [curve.name, *point.cells(self.load)]
            for curve in self.servers
            for point in curve.points
        ]
        table = columns([head, *rows], left=2)
        return "\n".join([f"{self.load}\n", table, legend, *self.warnings()])

    def warnings(self) -> list[str]:
        return [
            f"{curve.name}, {point.level}: {warning}"
            for curve in self.servers
            for point in curve.points
            for warning in point.warnings(self.load)
        ]


def _figure(value: float) -> str:
    """Three significant digits, or more instead of an exponent."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
