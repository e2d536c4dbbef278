"""The prompts of the families that have an encoder instead of a chat template.

They are spelled out, since the gateway's own encoder would agree with its own mistakes.
"""

from collections.abc import Mapping

from baton_cli.verify.known_prompts import deepseek_v4, deepseek_v32
from baton_cli.verify.known_prompts.base import KnownPrompts
from baton_cli.verify.probe import Probe

_REGISTRY = [
    deepseek_v32.KNOWN_PROMPTS,
    deepseek_v4.KNOWN_PROMPTS,
]


async def known_prompts_for(probe: Probe, prompts: Mapping[str, str]) -> KnownPrompts | None:
    """The name counts before `prompts`, so that a model with its relative's format is found out."""

    def evidence(known: KnownPrompts) -> tuple[bool, bool]:
        return known.is_named(probe), known.call_opener in prompts.get("tools", "")

    candidates = [known for known in _REGISTRY if await known.applies_to(probe)]
    return max(candidates, key=evidence, default=None)
