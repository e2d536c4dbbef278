"""What DeepSeek-V4 must be shown for each conversation."""

from baton_cli.verify.conversations import SYSTEM, USER
from baton_cli.verify.known_prompts.base import KnownPrompts

_EFFORT = """\
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
_TOOLS_PREAMBLE = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
_DIRECT = f"<｜begin▁of▁sentence｜>{SYSTEM['content']}"
_THINKING = f"<｜begin▁of▁sentence｜>{_EFFORT}{SYSTEM['content']}"
_ASKED = f"<｜User｜>{USER['content']}<｜Assistant｜>"
_ASKED_AGAIN = "</think>It is 7.<｜end▁of▁sentence｜><｜User｜>And twice that?<｜Assistant｜>"
_TOOLS = f"""

{_TOOLS_PREAMBLE}\
{{"name": "report", "description": "Report the value of a key.", "parameters": {{"type": "object", \
"properties": {{"key": {{"type": "string"}}, "value": {{"type": "integer"}}}}, \
"required": ["key", "value"]}}}}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
_CALLED = """<think>I will report it.</think>

<｜DSML｜tool_calls>
<｜DSML｜invoke name="report">
<｜DSML｜parameter name="key" string="true">café</｜DSML｜parameter>
<｜DSML｜parameter name="value" string="false">7</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls><｜end▁of▁sentence｜>\
<｜User｜><tool_result>Reported.</tool_result><｜Assistant｜>"""

_PROMPTS = {
    "a chat": f"{_DIRECT}{_ASKED}{_ASKED_AGAIN}</think>",
    "thinking": f"{_THINKING}{_ASKED}{_ASKED_AGAIN}<think>",
    "tools": f"{_DIRECT}{_TOOLS}{_ASKED}</think>",
    "a tool loop": f"{_THINKING}{_TOOLS}{_ASKED}{_CALLED}<think>",
}

KNOWN_PROMPTS = KnownPrompts(
    title="DeepSeek-V4's format",
    marker_token="｜DSML｜",
    has_indexer=True,
    name_pattern=r"deepseek[._-]?v4(?![._]?1)",
    call_opener="<｜DSML｜tool_calls>",
    tools_preamble=_TOOLS_PREAMBLE,
    prompts=_PROMPTS,
)
