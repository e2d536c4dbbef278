"""Runs the cases of a check, and tells a fault from bad luck."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from baton_cli.verify.findings import Finding, listing
from baton_cli.verify.probe import Probe
from baton_cli.verify.traces import Gap

Case = TypeVar("Case", int, str)  # a prompt's length, or a description
Trial = Callable[[], Awaitable[Gap]]

ATTEMPTS = 3  # a case fails if the first does, and one more


@dataclass
class Results(Generic[Case]):
    tolerance: float
    passed: dict[Case, Gap] = field(default_factory=dict)
    failed: dict[Case, Gap] = field(default_factory=dict)
    doubtful: dict[Case, Gap] = field(default_factory=dict)  # failed once, and then no more

    @property
    def usual_gaps(self) -> list[float]:
        return [gap.size for gap in self.passed.values()]

    def finding(self, subject: str, part: str, measure: str = "gap") -> Finding:
        """`subject` names what was compared, and `part` what is at fault if they differ."""
        gaps = self.passed | self.doubtful | self.failed
        worst = max((self.failed or gaps).values(), key=lambda gap: gap.size)
        amount = (
            worst.problem or f"{measure} {worst.size:.2g}, where {self.tolerance:.2g} is allowed"
        )
        if self.failed:
            others = f", but not {_named(self.passed)}" if self.passed else ""
            detail = f"{subject} differ {_named(self.failed)}{others}: {amount}"
        elif self.doubtful:
            detail = f"{subject} differed once {_named(self.doubtful)}, and not again: {amount}"
        elif worst.size:
            detail = f"{subject} agree: {amount}"
        else:
            detail = f"{subject} are identical"
        return Finding(
            status="fail" if self.failed else "warn" if self.doubtful else "ok",
            detail=detail,
            part=part if self.failed else None,
            tolerance=self.tolerance,
            gaps={str(case): gap.size for case, gap in gaps.items()},
        )


async def run_cases(probe: Probe, cases: Mapping[Case, Trial], tolerance: float) -> Results[Case]:
    """A trial draws a fresh prompt each time. A tie will hardly come twice, and a fault will."""
    results = Results[Case](tolerance)
    for case, trial in cases.items():
        probe.start_session()
        if (gap := await trial()).size <= tolerance:
            results.passed[case] = gap
            continue
        for _ in range(ATTEMPTS - 1):
            if (await trial()).size > tolerance:
                results.failed[case] = gap
                break
        else:
            results.doubtful[case] = gap
    return results


async def run_lengths(
    probe: Probe, trial: Callable[[int], Awaitable[Gap]], tolerance: float
) -> Results[int]:
    cases = {length: partial(trial, length) for length in probe.lengths}
    return await run_cases(probe, cases, tolerance)


def _named(cases: Mapping[Case, Gap]) -> str:
    if all(isinstance(case, int) for case in cases):
        return f"at {listing(cases)} tokens"
    return f"for {listing(cases)}"
