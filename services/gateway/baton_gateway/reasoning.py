"""How a model sets its reasoning apart from its answer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The tags around a block of reasoning. The prompt shows whether a block is already open."""

    start: str
    end: str


THINK_TAGS = ReasoningFormat("<think>", "</think>")
