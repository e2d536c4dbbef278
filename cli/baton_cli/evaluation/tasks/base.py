"""What every task has, and what those with a data set share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from baton_cli.client.reply import Json, Reply
from baton_cli.evaluation.rows import download
from baton_core.errors import StartupError

_GENERATED_QUESTIONS = 100


@dataclass(frozen=True)
class Selection:
    """Which questions to ask. The fields are named as the flags are."""

    offset: int = 0
    limit: int | None = None
    data: Path | None = None
    shots: int | None = None
    shots_data: Path | None = None
    subject: Sequence[str] | None = None
    lines: int | None = None
    seed: int | None = None

    @property
    def numbers(self) -> range:
        """Of the questions, for a task that can make up any number of them."""
        return range(self.offset, self.offset + (self.limit or _GENERATED_QUESTIONS))


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    expected: str
    group: str = ""
    solution: str = ""  # the reply that it is shown with as an example
    instruction: str = ""
    examples: Sequence["Question"] = ()
    tools: Sequence[Json] = ()

    def as_prompt(self) -> str:
        solved = [f"{each.text}\nAnswer: {each.solution}" for each in self.examples]
        return "\n\n".join(filter(None, [self.instruction, *solved, f"{self.text}\nAnswer:"]))

    def as_messages(self) -> list[Json]:
        """Examples are turns of their own. In one message, models answer them all over again."""
        turns = [("system", self.instruction)] if self.instruction else []
        for example in self.examples:
            turns += [("user", example.text), ("assistant", example.solution)]
        return [{"role": role, "content": text} for role, text in [*turns, ("user", self.text)]]


@dataclass(frozen=True)
class Answer:
    value: str
    stated: bool = True  # or else it is a guess, such as the last number in the text


class EvalTask(ABC):
    flags: ClassVar[frozenset[str]]  # the fields of a selection that apply, but offset and limit
    apis: ClassVar[Sequence[str]] = ("chat",)  # the first is the default
    max_tokens: ClassVar[int] = 512
    when_unanswered: ClassVar[str]  # advice

    @abstractmethod
    def questions(self, selection: Selection) -> list[Question]: ...

    @abstractmethod
    def answer(self, reply: Reply) -> Answer | None: ...

    def lm_eval_answer(self, reply: Reply) -> str | None:
        """What lm-eval's stricter pattern finds, maybe nothing. None if it has no such task."""
        return None


class DataSet(EvalTask):
    repository: ClassVar[str]
    questions_file: ClassVar[str]
    examples_file: ClassVar[str]
    default_shots: ClassVar[int] = 5

    @abstractmethod
    def read(self, path: Path) -> list[Question]: ...

    def questions(self, selection: Selection) -> list[Question]:
        everything = self.read(selection.data or download(self.repository, self.questions_file))
        asked = _select(everything, selection)
        shots = self.default_shots if selection.shots is None else selection.shots
        if not shots:
            return asked
        if selection.shots_data or not selection.data:
            solved = self.read(
                selection.shots_data or download(self.repository, self.examples_file)
            )
        else:
            solved = everything
        by_group = _by_group(solved)
        return [
            replace(question, examples=_examples(question, by_group[question.group], shots))
            for question in asked
        ]


def _by_group(questions: list[Question]) -> dict[str, list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.group].append(question)
    return groups


def _select(questions: list[Question], selection: Selection) -> list[Question]:
    """The offset and the limit count within each subject."""
    groups = _by_group(questions)
    subjects = [name.strip().lower().replace("_", " ") for name in selection.subject or groups]
    if unknown := [name for name in subjects if name not in groups]:
        raise StartupError(f"--subject {unknown[0]}: choose from {', '.join(sorted(groups))}")
    asked = [
        question
        for name in dict.fromkeys(subjects)
        for question in groups[name][selection.offset :][: selection.limit]
    ]
    if not asked:
        most = max(len(groups[name]) for name in subjects)
        raise StartupError(f"--offset {selection.offset} is past the last of {most} questions")
    return asked


def _examples(question: Question, solved: list[Question], shots: int) -> list[Question]:
    """The first ones, but never the question itself."""
    examples = [each for each in solved[: shots + 1] if each.text != question.text][:shots]
    if len(examples) < shots:
        subject = f" of {question.group}" if question.group else ""
        raise StartupError(
            f"{shots} shots need as many solved examples{subject}, and there are {len(examples)}; "
            "lower --shots, or give more with --shots-data"
        )
    return examples
