"""What the prompts of DeepSeek-V3.2 and V4 share."""

from baton_gateway.calls.dsml_tags import MARK

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
CONTROL_TOKENS = frozenset({BOS, EOS, USER, ASSISTANT, MARK})

RESPONSE_FORMAT = (
    "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{}"
)
