"""Two runs, question by question."""

import statistics
from collections import Counter
from typing import Self

from pydantic import BaseModel

from baton_cli.client.chance import plus_minus, sign_test, standard_error
from baton_cli.client.files import Stored
from baton_cli.evaluation.report import CAUSES, Score
from baton_cli.evaluation.samples import Outcome, Run, Sample, differences
from baton_core.errors import StartupError

_SIGNIFICANCE = 0.05
_LISTED = 10


class Side(BaseModel):
    file: str
    score: Score
    lost_alone: dict[str, Outcome]  # by id, the questions that only the other run got right

    @classmethod
    def of(cls, run: Run, own: list[Sample], others: list[Sample]) -> Self:
        pairs = zip(own, others, strict=True)
        lost = {
            mine.id: mine.outcome
            for mine, other in pairs
            if other.is_correct and not mine.is_correct
        }
        return cls(file=str(run.path), score=Score.of(own), lost_alone=lost)

    def __str__(self) -> str:
        lines = [f"{self.file}: {self.score}, and lost {len(self.lost_alone)} that the other won"]
        for cause, count in Counter(self.lost_alone.values()).most_common():
            ids = [key for key, outcome in self.lost_alone.items() if outcome == cause]
            more = ", ..." if count > _LISTED else ""
            lines.append(f"{count:>5}  {CAUSES[cause]}: {', '.join(ids[:_LISTED])}{more}")
        return "\n".join(lines)


class Comparison(Stored):
    format: str = "baton-eval-comparison"
    version: int = 1
    first: Side
    second: Side
    changed_settings: list[str]
    unpaired: int
    difference: float  # the second less the first
    standard_error: float
    p_value: float
    more_than_noise: bool

    @classmethod
    def of(cls, first: Run, second: Run) -> Self:
        before, after = _paired(first, second)
        pairs = zip(before, after, strict=True)
        gains = [int(new.is_correct) - int(old.is_correct) for old, new in pairs]
        p_value = sign_test(gains)
        return cls(
            first=Side.of(first, before, after),
            second=Side.of(second, after, before),
            changed_settings=differences(first.header, second.header),
            unpaired=len(first.samples) + len(second.samples) - 2 * len(gains),
            difference=statistics.fmean(gains),
            standard_error=standard_error(gains),
            p_value=p_value,
            more_than_noise=p_value < _SIGNIFICANCE,
        )

    def __str__(self) -> str:
        left_out = f" ({self.unpaired} more are in only one)" if self.unpaired else ""
        verdict = "more than noise" if self.more_than_noise else "within noise"
        difference = f"{self.difference:+.3f}{plus_minus(self.standard_error)}"
        return "\n".join(
            [
                f"{self.first.score.questions} questions are in both runs{left_out}.",
                *(f"Changed: {change}" for change in self.changed_settings),
                f"\n{self.first}\n{self.second}\n",
                f"The difference, {difference}, is {verdict} (p = {self.p_value:.2g}).",
            ]
        )


def _paired(first: Run, second: Run) -> tuple[list[Sample], list[Sample]]:
    """By their text, since two files may number the same questions differently."""
    before = _by_question(first)
    after = _by_question(second)
    if not (shared := [key for key in before if key in after]):
        raise StartupError(f"{first.path} and {second.path} have no question in common")
    return [before[key] for key in shared], [after[key] for key in shared]


def _by_question(run: Run) -> dict[tuple[str, int], Sample]:
    """A data set may hold a question twice, so each is keyed with how often it has come."""
    seen = Counter[str]()
    keyed = {}
    for sample in sorted(run.samples.values(), key=lambda each: (len(each.id), each.id)):
        seen[sample.question] += 1
        keyed[sample.question, seen[sample.question]] = sample
    return keyed
