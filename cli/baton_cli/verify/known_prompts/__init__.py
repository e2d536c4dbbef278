"""The prompts of the families that have an encoder instead of a chat template.

They are spelled out, since the gateway's own encoder would agree with its own mistakes.
"""

from baton_cli.verify.known_prompts import deepseek_v32
from baton_cli.verify.known_prompts.base import KnownPrompts
from baton_cli.verify.probe import Probe

_REGISTRY = [
    deepseek_v32.KNOWN_PROMPTS,
]


async def known_prompts_for(probe: Probe) -> KnownPrompts | None:
    for known in _REGISTRY:
        if await known.applies_to(probe):
            return known
    return None
