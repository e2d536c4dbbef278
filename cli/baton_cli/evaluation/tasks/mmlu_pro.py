"""MMLU-Pro (Wang et al. 2024): up to ten options a question, in fourteen subjects."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from baton_cli.client.reply import Reply
from baton_cli.evaluation.rows import read_rows
from baton_cli.evaluation.tasks.base import Answer, DataSet, Question

_LETTERS = "ABCDEFGHIJ"
_INSTRUCTION = (
    "Answer this multiple-choice question on {}. Work through it, then end with "
    '"The answer is (X)", where X is the letter of the right option.'
)
_DRESSING = r"(?:[\s*_:$(\[{]|\\[(\[]|\\(?:boxed|text|textbf|mathbf)|(?i:option|choice))*"
# "A" and "I" are also words, but then another word follows.
_LETTER = r"([B-HJ]\b|[AI]\b(?!'| (?!because|since)[a-z]))"
_STATEMENT = re.compile(
    rf"(?:(?i:(?:answer|option|choice)(?: is|\**:))|\\boxed){_DRESSING}{_LETTER}"
)
_LETTER_ALONE = re.compile(rf"{_DRESSING}([A-J])(?:\W*|[.):]\**\s[^\n]*)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class _Row(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    question: str
    options: Annotated[list[str], Field(min_length=2, max_length=len(_LETTERS))]
    answer: str
    category: str = Field("other", validation_alias=AliasChoices("category", "subject"))
    cot_content: str = ""

    @field_validator("options", mode="before")
    @classmethod
    def _from_a_cell(cls, options: object) -> object:
        """A CSV cell holds JSON, or a list as Python prints it, or as NumPy does: no commas."""
        if isinstance(options, str):
            with suppress(ValueError):
                return json.loads(options)
            if re.fullmatch(r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", options)):
                with suppress(SyntaxError):
                    return [ast.literal_eval(each) for each in _QUOTED.findall(options)]
        return options

    @model_validator(mode="after")
    def _names_an_option(self) -> Self:
        letters = list(_LETTERS[: len(self.options)])
        if self.answer.upper() not in letters:
            raise ValueError(
                f"answer must be a letter from A to {letters[-1]}, not {self.answer!r}"
            )
        return self


class MmluPro(DataSet):
    flags = frozenset({"data", "shots", "shots_data", "subject"})
    apis = ("chat", "completions")
    max_tokens = 8192
    when_unanswered = "The reply names no letter. Show the model the form with --shots 5."
    repository = "TIGER-Lab/MMLU-Pro"
    questions_file = "data/test-00000-of-00001.parquet"
    examples_file = "data/validation-00000-of-00001.parquet"

    def read(self, path: Path) -> list[Question]:
        return [_question(number, row) for number, row in enumerate(read_rows(path, _Row))]

    def answer(self, reply: Reply) -> Answer | None:
        """The last that is announced, since a model may change its mind or go over the examples."""
        if found := _STATEMENT.findall(reply.text):
            return Answer(found[-1])
        alone = _LETTER_ALONE.fullmatch(reply.text.strip())
        return Answer(alone[1], stated=False) if alone else None

    def lm_eval_answer(self, reply: Reply) -> str:
        found = re.search(r"answer is \(?([A-J])", reply.text)
        return found[1] if found else ""


def _question(number: int, row: _Row) -> Question:
    subject = row.category.lower().replace("_", " ")
    letter = row.answer.upper()
    options = "".join(
        f"\n{mark}. {option}"
        for mark, option in zip(_LETTERS, row.options, strict=False)
        if option != "N/A"  # pads the examples to ten
    )
    return Question(
        str(number),
        f"Question: {row.question}\nOptions:{options}",
        letter,
        group=subject,
        solution=row.cot_content.removeprefix("A: ") or f"The answer is ({letter}).",
        instruction=_INSTRUCTION.format(subject),
    )
