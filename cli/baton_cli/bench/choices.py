"""The workload and the levels that the flags of `baton bench` ask for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from baton_cli.bench.loads import DEFAULT_TOKENS, Load
from baton_cli.bench.replay import TraceWorkload
from baton_cli.bench.trace import Trace
from baton_cli.bench.traffic import Level, RandomWorkload, Workload
from baton_cli.client.terminal import note
from baton_core.errors import StartupError
from baton_core.settings import flag

Number = TypeVar("Number", int, float)

_FEWEST_CONVERSATIONS = 8
_ROUNDS = 4
_ARRIVAL_SECONDS = 30
_SHARED_TOKENS = 1024
_TURNS = 4

_RANDOM_FLAGS = ("load", "prompt_tokens", "prefix_tokens", "turns")
_TRACE_FLAGS = ("time_scale", "timestamp_unit", "block_size", "too_long")


@dataclass(frozen=True)
class Choices:
    """The fields are named as the flags are, and are None where a flag was not given."""

    load: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    prefix_tokens: int | None
    turns: int | None
    trace: Path | None
    time_scale: str | None
    timestamp_unit: str | None
    block_size: int | None
    too_long: str | None
    concurrency: str | None
    rate: str | None
    requests: int | None

    def resolve(self) -> tuple[Workload, list[Level]]:
        if len(paces := self._given("concurrency", "rate", "time_scale")) > 1:
            raise StartupError(f"give {paces[0]} or {paces[1]}, not both")
        if self.trace and (stray := self._given(*_RANDOM_FLAGS)):
            raise StartupError(f"{stray[0]} does not apply to --trace, which has its own prompts")
        if not self.trace and (stray := self._given(*_TRACE_FLAGS)):
            raise StartupError(f"{stray[0]} needs --trace")
        return self._replayed(self.trace) if self.trace else self._random()

    def _given(self, *names: str) -> list[str]:
        return [flag(name) for name in names if getattr(self, name) not in (None, "")]

    def _random(self) -> tuple[Workload, list[Level]]:
        shared = _SHARED_TOKENS if self.load == "shared-prefix" else 0
        load = Load(
            name=self.load or "random",
            prefix_tokens=shared if self.prefix_tokens is None else self.prefix_tokens,
            prompt_tokens=self.prompt_tokens or DEFAULT_TOKENS,
            output_tokens=self.output_tokens or DEFAULT_TOKENS,
            turns=self.turns or (_TURNS if self.load == "multi-turn" else 1),
        )

        def size(default: float) -> int:
            if self.requests:
                return math.ceil(self.requests / load.turns)
            return math.ceil(max(default, _FEWEST_CONVERSATIONS))

        levels = [Level(rate=r, conversations=size(r * _ARRIVAL_SECONDS)) for r in self._rates()]
        levels = levels or [
            Level(concurrency=n, conversations=max(size(n * _ROUNDS), n)) for n in self._widths()
        ]
        return RandomWorkload(load), levels

    def _replayed(self, path: Path) -> tuple[Workload, list[Level]]:
        trace = Trace.read(path, self.requests, self.block_size, self.timestamp_unit)
        count = len(trace.requests)
        if self.time_scale and trace.seconds is None:
            raise StartupError(f"--time-scale needs timestamps, and {path} has none")
        if self.rate:
            levels = [Level(rate=rate, conversations=count) for rate in self._rates()]
        elif self.concurrency or trace.seconds is None:
            levels = [Level(concurrency=n, conversations=count) for n in self._widths()]
        else:
            note(f"{path}: {count} requests, which arrived over {trace.seconds:g} s")
            scales = _sweep("--time-scale", self.time_scale or "1", float)
            levels = [Level(time_scale=scale, conversations=count) for scale in reversed(scales)]
        truncates = self.too_long == "truncate"
        return TraceWorkload(trace, path, self.output_tokens, truncates=truncates), levels

    def _rates(self) -> list[float]:
        return _sweep("--rate", self.rate, float) if self.rate else []

    def _widths(self) -> list[int]:
        return _sweep("--concurrency", self.concurrency or "1", int)


def _sweep(name: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    try:
        values = sorted(kind(word) for word in text.replace(",", " ").split())
    except ValueError:
        values = []
    if not values or not all(0 < value < math.inf for value in values):
        raise StartupError(f"{name} {text}: give positive numbers, such as 1,4,16")
    return values
