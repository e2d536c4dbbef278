"""The part of V3.2's chat format that the task needs.

It is kept apart from Baton's encoder, so that each checks the other.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
DSML = "｜DSML｜"
THINK = "<think>"
END_THINK = "</think>"

_TOOLS_PREAMBLE = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<{DSML}function_calls>" block like the following as part \
of your reply to the user:
<{DSML}function_calls>
<{DSML}invoke name="$FUNCTION_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$FUNCTION_NAME2">
...
</{DSML}invoke>
</{DSML}function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<{DSML}function_calls>
...
</{DSML}function_calls>

<function_results>
...
</function_results>

{THINK}...thinking about results{END_THINK}

Here are the functions available in JSONSchema format:
"""


def opening(tools: Sequence[Mapping[str, Any]]) -> str:
    """What precedes the first user turn when there is no system text."""
    if not tools:
        return BOS
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"{BOS}\n\n{_TOOLS_PREAMBLE}<functions>\n{schemas}\n</functions>\n"


def user_turn(content: str, *, thinking: bool) -> str:
    return f"{USER}{content}{ASSISTANT}{THINK if thinking else END_THINK}"


def assistant_turn(reasoning: str | None, name: str, arguments: Mapping[str, str | int]) -> str:
    """A reply that makes one call. `reasoning` is None in chat mode."""
    thought = "" if reasoning is None else reasoning + END_THINK
    lines = [
        f"<{DSML}function_calls>",
        f'<{DSML}invoke name="{name}">',
        *(_parameter(*argument) for argument in arguments.items()),
        f"</{DSML}invoke>",
        f"</{DSML}function_calls>",
    ]
    return thought + "\n\n" + "\n".join(lines) + EOS


def _parameter(name: str, value: str | int) -> str:
    is_string = json.dumps(isinstance(value, str))
    return f'<{DSML}parameter name="{name}" string="{is_string}">{value}</{DSML}parameter>'
