"""Long-context recall: one line of a long table, from any depth."""

import random

from baton_cli.client.lookups import Table
from baton_cli.client.reply import Reply
from baton_cli.evaluation.tasks.base import Answer, EvalTask, Question, Selection
from baton_cli.evaluation.tasks.numbers import final_number

_DEFAULT_LINES = 1000
_PARTS = ("top", "middle", "bottom")


class Recall(EvalTask):
    flags = frozenset({"lines", "seed"})
    max_tokens = 256
    when_unanswered = "The reply holds no number. Try fewer --lines to find where that begins."

    def questions(self, selection: Selection) -> list[Question]:
        return [self._question(number, selection) for number in selection.numbers]

    def answer(self, reply: Reply) -> Answer | None:
        return final_number(reply.text + "".join(call.arguments for call in reply.calls))

    def _question(self, number: int, selection: Selection) -> Question:
        rng = random.Random(f"{selection.seed or 0}/{number}")
        part = number % len(_PARTS)
        depth = (part + rng.random()) / len(_PARTS)
        table = Table.draw(rng, selection.lines or _DEFAULT_LINES, depth)
        return Question(str(number), table.question, str(table.answer), group=_PARTS[part])
