"""A model family's prompts, and how to tell from outside that a server runs that family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from baton_cli.verify.probe import Probe


@dataclass(frozen=True, slots=True)
class KnownPrompts:
    title: str  # names the format in a finding
    marker_token: str  # a text that is one token in the family's tokenizer
    has_indexer: bool  # then a server that reports index_topk may have any name
    name_pattern: str  # found in the served model's name
    call_opener: str  # tells the family from one with the same marker, if the name does not
    tools_preamble: str  # must reach the model even through an operator's template
    prompts: Mapping[str, str]  # by the name of the conversation

    def is_named(self, probe: Probe) -> bool:
        return re.search(self.name_pattern, probe.server.model, re.IGNORECASE) is not None

    async def applies_to(self, probe: Probe) -> bool:
        shows_indexer = self.has_indexer and probe.deployment.index_topk > 0
        if not (self.is_named(probe) or shows_indexer):
            return False
        return len(await probe.tokenize(prompt=self.marker_token, add_special_tokens=False)) == 1
