"""A run's file: one line that describes the run, then one for each answer as it comes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from baton_cli.client.files import Stored, check_writable, first_problem
from baton_cli.client.reply import Json
from baton_core.errors import StartupError
from baton_core.text_files import read_text

Outcome = Literal["correct", "token_limit", "stop_string", "no_answer", "failed", "wrong"]


class Header(Stored):
    written_by = "baton eval"
    format: str = "baton-eval-samples"
    version: int = 1
    task: str
    url: str
    settings: Json  # all that decides the answers, besides the server and the questions
    first_request: Json
    names_stop_strings: bool = False  # the server is known to say when one ended a reply


class Sample(BaseModel):
    id: str
    group: str
    outcome: Outcome
    expected: str
    answer: str | None = None
    lm_eval_answer: str | None = None
    finish_reason: str | None = None
    stop_string: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    question: str
    reasoning: str = ""
    text: str = ""
    calls: list[Json] = []
    request_digest: str

    @property
    def is_correct(self) -> bool:
        return self.outcome == "correct"

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.reasoning.strip() or self.calls)


@dataclass
class Run:
    path: Path
    header: Header
    samples: dict[str, Sample]  # by id; of two with one id, the later counts

    @classmethod
    def load(cls, path: Path) -> Self:
        lines = read_text(path).split("\n")
        filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        _, first = next(filled, (1, ""))
        run = cls(path, Header.parse(_decoded(first), path), {})
        for number, line in filled:
            if (content := _decoded(line)) is None and number == len(lines):
                break  # the run was killed as it wrote this
            try:
                sample = Sample.model_validate(content)
            except ValidationError as error:
                problem = "not JSON" if content is None else first_problem(error)
                raise StartupError(f"{path}, line {number}: {problem}") from None
            run.samples[sample.id] = sample
        return run

    @classmethod
    def start_or_resume(cls, path: Path, header: Header) -> Self:
        check_writable(path)
        if not path.exists() or not path.stat().st_size:
            return cls(path, header, {})
        run = cls.load(path)
        if changes := differences(run.header, header):
            raise StartupError(
                f"{path} holds a run with other settings ({'; '.join(changes)}); "
                "give another --output"
            )
        return run

    @contextmanager
    def recording(self) -> Iterator[Callable[[Sample], None]]:
        """Gives a function that saves a sample.

        A resumed file may end in a torn line, so a clean copy takes its place once that is whole.
        """
        target = self.path.resolve()
        written = target.with_name(f"{target.name}.new") if self.samples else target
        with written.open("w", buffering=1) as file:

            def record(sample: Sample) -> None:
                self.samples[sample.id] = sample
                print(json.dumps(sample.model_dump()), file=file)

            print(self.header.as_json(), file=file)
            for sample in self.samples.values():
                record(sample)
            if written != target:
                written.replace(target)
            yield record


def differences(old: Header, new: Header) -> list[str]:
    before, after = ({"task": h.task, "url": h.url, **h.settings} for h in (old, new))
    return [
        f"{name} {json.dumps(before.get(name))} → {json.dumps(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _decoded(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None
