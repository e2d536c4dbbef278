"""Conversations that try a prompt format."""

from baton_cli.client.options import thinking_fields
from baton_cli.client.reply import Json

TOOL: Json = {
    "type": "function",
    "function": {
        "name": "report",
        "description": "Report the value of a key.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string"}, "value": {"type": "integer"}},
            "required": ["key", "value"],
        },
    },
}
_CALL = {"name": "report", "arguments": '{"key": "café", "value": 7}'}
SYSTEM = {"role": "system", "content": "Be brief.\n\nUse digits."}
USER = {"role": "user", "content": "Here is a table.\n\n  café=7\n\n\nWhat is café?"}
_CHAT = [
    SYSTEM,
    USER,
    {"role": "assistant", "content": "It is 7."},
    {"role": "user", "content": "And twice that?"},
]
_TOOL_LOOP = [
    SYSTEM,
    USER,
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "I will report it.",
        "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "call00001", "content": "Reported."},
]

CONVERSATIONS: dict[str, Json] = {
    "a chat": {"messages": _CHAT, **thinking_fields(False)},
    "thinking": {"messages": _CHAT, **thinking_fields(True)},
    "tools": {"messages": [SYSTEM, USER], "tools": [TOOL], **thinking_fields(False)},
    "a tool loop": {"messages": _TOOL_LOOP, "tools": [TOOL], **thinking_fields(True)},
}
