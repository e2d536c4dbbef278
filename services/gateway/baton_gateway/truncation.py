"""Shortens a conversation from its beginning, for callers who prefer that to a refusal."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from baton_gateway.prompts import history
from baton_gateway.request import Conversation


def truncate(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """The longest form that fits, or else the shortest.

    The opening system messages and the last user message always stay. Whole turns go first, and
    then the oldest steps of the last turn, each a call with its results.
    """
    messages = history.normalize(conversation).messages  # where each result follows its call
    system = list(takewhile(lambda message: message.role == "system", messages))
    turns = [index for index, message in enumerate(messages) if message.role == "user"]
    last_turn = turns[-1] if turns else len(system) - 1
    question = [messages[last_turn]] if turns else []
    steps = [i for i in range(last_turn + 1, len(messages)) if messages[i].role == "assistant"]
    starts = [len(system), *turns, *steps]

    def starting_at(start: int) -> Conversation:
        kept = [*system, *question] if start > last_turn else system
        return replace(conversation, messages=[*kept, *messages[start:]])

    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(starting_at(at)))
    return starting_at(starts[first])
