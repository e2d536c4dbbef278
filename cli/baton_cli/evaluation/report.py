"""A run's score, where the rest went, and what to change."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from baton_cli.client.chance import plus_minus, standard_error, wilson_interval
from baton_cli.client.files import Stored
from baton_cli.client.reply import Json
from baton_cli.client.terminal import columns
from baton_cli.evaluation.samples import Outcome, Run, Sample
from baton_cli.evaluation.tasks import TASKS

CAUSES: dict[Outcome, str] = {
    "token_limit": "cut by the token limit",
    "stop_string": "cut by a stop string",
    "no_answer": "no answer found",
    "failed": "request failed",
    "wrong": "wrong",
}


class Score(BaseModel):
    questions: int
    correct: int
    accuracy: float
    standard_error: float

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        marks = [sample.is_correct for sample in samples]
        return cls(
            questions=len(marks),
            correct=sum(marks),
            accuracy=statistics.fmean(marks),
            standard_error=standard_error(marks),
        )

    def __str__(self) -> str:
        return f"{self.accuracy:.3f}{plus_minus(self.standard_error)}"

    @property
    def interval(self) -> str:
        low, high = wilson_interval(self.correct, self.questions)
        return f"95% interval {low:.3f} to {high:.3f}"


class Loss(BaseModel):
    cause: Outcome
    count: int
    advice: str


class EvalReport(Stored):
    format: str = "baton-eval-report"
    version: int = 1
    task: str
    settings: Json
    samples_file: str
    score: Score
    groups: dict[str, Score]
    losses: list[Loss]  # the largest first
    lm_eval_accuracy: float | None
    median_prompt_tokens: int
    median_output_tokens: int
    longest_output_tokens: int

    @classmethod
    def of(cls, run: Run, samples: Sequence[Sample]) -> Self:
        lost = {cause: [each for each in samples if each.outcome == cause] for cause in CAUSES}
        groups = dict.fromkeys(sample.group for sample in samples if sample.group)
        answered = [sample for sample in samples if not sample.error] or samples
        lengths = [sample.output_tokens for sample in answered]
        strict = [sample.lm_eval_answer == sample.expected for sample in samples]
        has_strict = any(sample.lm_eval_answer is not None for sample in samples)
        return cls(
            task=run.header.task,
            settings=run.header.settings,
            samples_file=str(run.path),
            score=Score.of(samples),
            groups={name: Score.of([s for s in samples if s.group == name]) for name in groups},
            losses=[
                Loss(cause=cause, count=len(own), advice=_advice(cause, own, run))
                for cause, own in sorted(lost.items(), key=lambda item: -len(item[1]))
                if own
            ],
            lm_eval_accuracy=statistics.fmean(strict) if has_strict else None,
            median_prompt_tokens=statistics.median_low(each.prompt_tokens for each in answered),
            median_output_tokens=statistics.median_low(lengths),
            longest_output_tokens=max(lengths),
        )

    def __str__(self) -> str:
        score = self.score
        settings = self.settings
        lines = [
            f"{self.task} on {settings['model']}: {settings['api']}, {settings['shots']} shots, "
            f"up to {settings['max_tokens']} tokens",
            f"Accuracy {score} ({score.correct} of {score.questions}; {score.interval})",
        ]
        if self.lm_eval_accuracy not in (None, score.accuracy):
            lines.append(f"lm-eval's stricter pattern would make it {self.lm_eval_accuracy:.3f}")
        if len(self.groups) > 1:
            rows = [
                [name, str(own), f"of {own.questions}", own.interval]
                for name, own in self.groups.items()
            ]
            lines += ["", columns(rows, left=2)]
        if self.losses:
            lines += ["", f"Why {score.questions - score.correct} were lost:"]
            for loss in self.losses:
                lines += [f"{loss.count:>5}  {CAUSES[loss.cause]}", f"{'':>7}→ {loss.advice}"]
        lines += [
            "",
            f"Tokens: {self.median_prompt_tokens} in the median prompt, "
            f"{self.median_output_tokens} in the median reply, and "
            f"{self.longest_output_tokens} in the longest.",
            f"Every sample is in {self.samples_file}",
        ]
        return "\n".join(lines)


def _advice(cause: Outcome, lost: Sequence[Sample], run: Run) -> str:
    settings = run.header.settings
    in_thought = sum(bool(sample.reasoning and not sample.text.strip()) for sample in lost)
    thinking = f" {in_thought} ended while the model was still reasoning." if in_thought else ""
    match cause:
        case "token_limit":
            return f"Raise --max-tokens from {settings['max_tokens']}.{thinking}"
        case "stop_string":
            [(stop, _)] = Counter(sample.stop_string for sample in lost).most_common(1)
            return f"The model wrote {stop!r} before its answer. Change --stop.{thinking}"
        case "no_answer":
            return _advice_when_unanswered(lost, run) + thinking
        case "failed":
            [(error, _)] = Counter(sample.error for sample in lost).most_common(1)
            return f"Run again with --output {run.path} to retry these. Most often: {error}"
        case _:
            return "The model finished, and was wrong. If that is too many, run baton verify."


def _advice_when_unanswered(lost: Sequence[Sample], run: Run) -> str:
    empty = sum(sample.is_empty for sample in lost)
    advice = [] if empty == len(lost) else [TASKS[run.header.task].when_unanswered]
    if empty:
        is_chat = run.header.settings["api"] == "chat"
        remedy = "Check the chat template" if is_chat else "A chat model may need --api chat"
        advice.append(
            f"{empty} were empty: the model ended its reply without writing anything. {remedy}. "
            "If that is not it, run baton verify."
        )
    if _may_hide_a_stop_string(lost, run):
        advice.append("The server did not say whether a stop string ended it: try --stop ''.")
    return " ".join(advice)


def _may_hide_a_stop_string(lost: Sequence[Sample], run: Run) -> bool:
    if not run.header.settings.get("stop") or run.header.names_stop_strings:
        return False
    if any(sample.stop_string for sample in run.samples.values()):
        return False
    return any(sample.output_tokens > 1 for sample in lost)  # one token is taken for the EOS
