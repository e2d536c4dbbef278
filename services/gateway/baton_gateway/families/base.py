"""What the gateway must know of a model family that the checkpoint's own files do not say."""

from dataclasses import dataclass
from typing import Any

from baton_gateway.calls.base import CallFormat
from baton_gateway.prompts import PromptFormat
from baton_gateway.reasoning import ReasoningFormat


@dataclass(frozen=True, slots=True)
class Family:
    """What a family leaves as None is read from the checkpoint's chat template."""

    name: str  # for `baton render --format`
    # A config.json belongs to the family if it names one of either.
    model_types: frozenset[str] = frozenset()
    architectures: frozenset[str] = frozenset()
    # Replaces the checkpoint's chat template, if the tokenizer has all of `control_tokens`.
    encoder: PromptFormat | None = None
    call_format: CallFormat | None = None
    reasoning: ReasoningFormat | None = None
    # In a caller's text these stay text, even if the tokenizer does not flag them as special.
    control_tokens: frozenset[str] = frozenset()
    part_separator: str = "\n"  # between the text parts of one message

    def matches(self, config: dict[str, Any]) -> bool:
        has_type = str(config.get("model_type")) in self.model_types
        architectures = map(str, config.get("architectures") or ())
        return has_type or not self.architectures.isdisjoint(architectures)


GENERIC = Family("generic")
