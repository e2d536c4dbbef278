"""The registry of model families, and of the formats that flags and chat templates can name."""

from typing import Any

from baton_gateway.calls.base import CallFormat
from baton_gateway.calls.deepseek_v3 import DeepSeekV3, DeepSeekV31
from baton_gateway.calls.tagged_json import Granite, Hermes
from baton_gateway.families import deepseek_v32
from baton_gateway.families.base import GENERIC, Family
from baton_gateway.reasoning import THINK_TAGS

# A model that needs only its chat template and one of the formats below needs no entry.
FAMILIES: list[Family] = [
    deepseek_v32.FAMILY,
]

# Those that belong to no family, in the order in which a template is tested for them.
_TEMPLATE_CALL_FORMATS = (DeepSeekV3(), DeepSeekV31(), Granite(), Hermes())

# By SGLang's names, which --reasoning-parser takes.
REASONING_FORMATS = dict.fromkeys(("deepseek-v3", "deepseek-r1", "qwen3"), THINK_TAGS)


def family_of(config: dict[str, Any]) -> Family:
    return next((family for family in FAMILIES if family.matches(config)), GENERIC)


def call_formats() -> dict[str, CallFormat]:
    """By name. The families' come first, since one may share its opening tag with a later one."""
    own = [family.call_format for family in FAMILIES if family.call_format]
    return {each.name: each for each in (*own, *_TEMPLATE_CALL_FORMATS)}


def taught_by(template: str) -> CallFormat | None:
    """The call format that a chat template shows to the model."""
    return next((each for each in call_formats().values() if each.appears_in(template)), None)
