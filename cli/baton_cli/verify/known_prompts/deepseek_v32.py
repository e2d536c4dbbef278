"""What DeepSeek-V3.2 must be shown for each conversation."""

from baton_cli.verify.conversations import SYSTEM, USER
from baton_cli.verify.known_prompts.base import KnownPrompts

_TOOLS_PREAMBLE = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
"""
_OPENING = f"<｜begin▁of▁sentence｜>{SYSTEM['content']}"
_ASKED = f"<｜User｜>{USER['content']}<｜Assistant｜>"
_ASKED_AGAIN = "</think>It is 7.<｜end▁of▁sentence｜><｜User｜>And twice that?<｜Assistant｜>"
_TOOLS = f"""

{_TOOLS_PREAMBLE}\
{{"name": "report", "description": "Report the value of a key.", "parameters": {{"type": "object", \
"properties": {{"key": {{"type": "string"}}, "value": {{"type": "integer"}}}}, \
"required": ["key", "value"]}}}}
</functions>
"""
_CALLED = """<think>I will report it.</think>

<｜DSML｜function_calls>
<｜DSML｜invoke name="report">
<｜DSML｜parameter name="key" string="true">café</｜DSML｜parameter>
<｜DSML｜parameter name="value" string="false">7</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls><｜end▁of▁sentence｜>

<function_results>
<result>Reported.</result>
</function_results>

"""

_PROMPTS = {
    "a chat": f"{_OPENING}{_ASKED}{_ASKED_AGAIN}</think>",
    "thinking": f"{_OPENING}{_ASKED}{_ASKED_AGAIN}<think>",
    "tools": f"{_OPENING}{_TOOLS}{_ASKED}</think>",
    "a tool loop": f"{_OPENING}{_TOOLS}{_ASKED}{_CALLED}<think>",
}

KNOWN_PROMPTS = KnownPrompts(
    title="DeepSeek's format",
    # Other models have its indexer, so it takes this too to tell.
    marker_token="｜DSML｜",
    has_indexer=True,
    name_pattern=r"v3[._-]?2",
    call_opener="<｜DSML｜function_calls>",
    tools_preamble=_TOOLS_PREAMBLE,
    prompts=_PROMPTS,
)
