"""Times the steps of one rank in this process, with no server around it."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from baton_core.generation import Sampling
from baton_core.network import LOOPBACK
from baton_core.settings import Settings
from baton_engine.distributed.topology import Topology
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight
from baton_engine.rehearsal.steps import set_up_for
from baton_engine.scheduling.plan import ReplicaPlan, Segment, StepPlan
from tools.bench.workloads import model_path, random_tokens, report

_ROUNDS = 60
TimedStep = Callable[[], object]


class Stepper:
    """A decode rank whose cache holds `tokens` of noise, so that no context needs a prefill."""

    def __init__(self, model: str, tokens: int, **flags: Any) -> None:
        settings = Settings.load(model_path=model, device="cpu", max_total_tokens=tokens, **flags)
        config, ops = preflight(settings, "decode")
        topology = Topology.build(config.layout, 0)
        self.rank = load_rank(config, open_checkpoint(config), ops, topology, LOOPBACK)
        for buffer in self.rank.cache.shard:
            paged = self.rank.cache[buffer]
            paged.values.copy_(torch.randn(paged.values.shape))
            if paged.scales is not None:
                paged.scales.fill_(1)
        self._free_rows = count()

    def decode(self, context: int, requests: int = 1, drafts: int = 0) -> TimedStep:
        return self._step(context, drafts + 1, requests, drafts=drafts)

    def prefill(self, tokens: int, context: int = 0) -> TimedStep:
        return self._step(context, tokens, 1, next_token=0)

    def _step(self, start: int, tokens: int, requests: int, **ending: Any) -> TimedStep:
        """Each step has rows of the request table to itself, so that steps can take turns."""
        rows = [next(self._free_rows) for _ in range(requests)]

        def segments() -> list[Segment]:
            return [Segment(row, random_tokens(tokens), start, **ending) for row in rows]

        set_up = set_up_for(segments(), self.rank.cache, sampling=Sampling(temperature=0))
        self.rank.lead(StepPlan([set_up]))
        return lambda: self.rank.lead(StepPlan([ReplicaPlan(segments())]))


def sparse_attention() -> None:
    for name in ("mini", "mini-v4"):
        model = Stepper(model_path(name), 33_000)
        short, long = model.decode(2048), model.decode(32_767)
        _compare(f"{name}: decode at 32k context against 2k", short, long)


def verification() -> None:
    dense = Stepper(model_path("smollm2"), 1024)
    _compare(
        "smollm2: verifying four tokens, in steps", dense.decode(192, drafts=3), dense.decode(192)
    )


def fp8_weights() -> None:
    bf16, fp8 = (Stepper(model_path(name), 1024).decode(192) for name in ("mini", "mini-fp8"))
    _compare("mini: decode in FP8 against bf16", bf16, fp8)


def _compare(what: str, *steps: TimedStep) -> None:
    first, second = median_seconds(steps, _ROUNDS)
    report(what, f"{first / second:.2f}× ({first * 1e3:.1f} ms, {second * 1e3:.1f} ms)")


def median_seconds(steps: Sequence[TimedStep], rounds: int) -> list[float]:
    """The steps take turns, so that a drift in the machine's speed spoils no ratio."""
    times: list[list[float]] = [[] for _ in steps]
    for step in steps:
        for _ in range(3):  # the second is recorded, and the rest replay it
            step()
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
