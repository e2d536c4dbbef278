"""The registry of model families, and of the formats that flags and chat templates can name."""

from typing import Any

from baton_gateway.calls.base import CallFormat
from baton_gateway.calls.deepseek_v3 import DeepSeekV3, DeepSeekV31
from baton_gateway.calls.glm import Glm
from baton_gateway.calls.kimi import Kimi
from baton_gateway.calls.tagged_json import Granite, Hermes
from baton_gateway.families import deepseek_v4, deepseek_v32
from baton_gateway.families.base import GENERIC
from baton_gateway.families.base import Family as Family
from baton_gateway.reasoning import THINK_TAGS

# A model that needs only its chat template and one of the formats below needs no entry.
FAMILIES: list[Family] = [
    deepseek_v32.FAMILY,
    deepseek_v4.FAMILY,
]

# Those that belong to no family, in the order in which a template is tested for them.
_TEMPLATE_CALL_FORMATS = (DeepSeekV3(), DeepSeekV31(), Glm(), Kimi(), Granite(), Hermes())

# Formats that Baton does not read, by a text that shows them in a template.
_UNREAD_CALL_FORMATS = {"<parameter=": "Qwen3-Coder's XML (qwen3_coder, or qwen3_xml)"}

# By SGLang's and vLLM's names, which --reasoning-parser takes.
REASONING_FORMATS = dict.fromkeys(
    (
        *("deepseek-r1", "deepseek-v3", "deepseek-v4", "deepseek_r1", "deepseek_v3", "deepseek_v4"),
        *("glm45", "glm47", "kimi_k2", "qwen3", "qwen3-thinking"),
    ),
    THINK_TAGS,
)


def family_of(config: dict[str, Any]) -> Family:
    return next((family for family in FAMILIES if family.matches(config)), GENERIC)


def call_formats() -> dict[str, CallFormat]:
    """By name. The families' come first, since one may share its opening tag with a later one."""
    own = [family.call_format for family in FAMILIES if family.call_format]
    return {each.name: each for each in (*own, *_TEMPLATE_CALL_FORMATS)}


def call_format_named(name: str) -> CallFormat | None:
    formats = call_formats().values()
    return next((each for each in formats if name in (each.name, *each.aliases)), None)


def taught_by(template: str) -> CallFormat | None:
    """The call format that a chat template shows to the model."""
    return next((each for each in call_formats().values() if each.appears_in(template)), None)


def unread_format_in(template: str) -> str | None:
    """The name of the call format that a chat template shows, if Baton has no parser for it."""
    return next((name for sign, name in _UNREAD_CALL_FORMATS.items() if sign in template), None)
