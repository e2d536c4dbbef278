"""The formats in which models write tool calls. Each is read, written and enforced in one class."""

from baton_gateway.calls.base import CallFormat
from baton_gateway.calls.deepseek_v3 import DeepSeekV3, DeepSeekV31
from baton_gateway.calls.dsml import Dsml
from baton_gateway.calls.tagged_json import Granite, Hermes

# In the order in which a template is tested for them.
FORMATS: dict[str, CallFormat] = {
    each.name: each for each in (Dsml(), DeepSeekV3(), DeepSeekV31(), Granite(), Hermes())
}


def taught_by(template: str) -> CallFormat | None:
    """The format that a chat template shows to the model."""
    return next((each for each in FORMATS.values() if each.appears_in(template)), None)
