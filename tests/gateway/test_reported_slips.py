"""What V4, GLM and Kimi are reported to write by mistake, whole and a character at a time."""

import pytest

from baton_gateway.request import Call
from tests.gateway.harness import dsml
from tests.gateway.samples import CALL_FORMATS
from tests.gateway.test_parser import READ_A, parse

V4 = dsml("a").replace("function_calls", "tool_calls")
GLM = "<tool_call>read_file<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"
KIMI = CALL_FORMATS["kimi_k2"].write([Call("", *READ_A)])
KIMI_ID = "functions.read_file:0"

SLIPS = {
    "deepseekv4": {
        "no slip": V4,
        "V3.2's block": dsml("a"),
        "no block": V4.replace("<｜DSML｜tool_calls>", "").replace("</｜DSML｜tool_calls>", ""),
        "no opener": V4.replace("<｜DSML｜tool_calls>", ""),
        "misspelt block": V4.replace("tool_calls", "toolcalls"),
        "misspelt closer": V4.replace("</｜DSML｜parameter>", "</｜DSML｜>"),
        "repeated closer": V4.replace("</｜DSML｜invoke>", "</｜DSML｜invoke>\n" * 2),
        "closer after the block": f"{V4}\n</｜DSML｜tool_calls>",
    },
    "glm47": {
        "no slip": GLM,
        "no value opener": GLM.replace("<arg_value>", ""),
        "no key opener": GLM.replace("<arg_key>", ""),
        "no key closer": GLM.replace("</arg_key>", ""),
        "no value closer": GLM.replace("</arg_value>", ""),
        "no call closer": GLM.removesuffix("</tool_call>"),
        "line breaks": GLM.replace("<arg_", "\n<arg_").replace("</tool", "\n</tool"),
        "JSON": '<tool_call>read_file{"path": "a"}</tool_call>',
    },
    "kimi_k2": {
        "no slip": KIMI,
        "spaces": KIMI.replace("|>", "|> ").rstrip(),
        "no prefix": KIMI.replace("functions.", ""),
        "underscores": KIMI.replace(KIMI_ID, "functions_read_file_0"),
        "no punctuation": KIMI.replace(KIMI_ID, "functionsreadfile0"),
        "a client's id": KIMI.replace(KIMI_ID, "call_9f2c"),
        "no section": KIMI.removeprefix("<|tool_calls_section_begin|>"),
        "no section closer": KIMI.removesuffix("<|tool_calls_section_end|>"),
    },
}


@pytest.mark.parametrize(("name", "slip"), [(name, slip) for name in SLIPS for slip in SLIPS[name]])
def test_the_call_is_made_and_no_markup_is_shown(name, slip):
    assert parse(name, SLIPS[name][slip]) == ("", "", [READ_A])


@pytest.mark.parametrize(
    "markup", ["</｜DSML｜tool_calls>", "<｜DSML｜tool_calls>\n</｜DSML｜tool_calls>"]
)
def test_dsml_that_holds_nothing_is_not_shown(markup):
    assert parse("deepseekv4", f"Done.{markup}") == ("", "Done.", [])


def test_a_broken_call_keeps_its_closers():
    output = V4.replace("<｜DSML｜invoke", "<｜DSML｜evoke")
    assert parse("deepseekv4", output) == ("", output, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("note", "null", None),
        *(("note", text, text) for text in ("12", "true", "1.10", '"q"', '{"a": 1}', " a\n", "")),
        ("note", "a</arg_value>b", "a</arg_value>b"),
        ("size", "12", 12),
        ("size", "many", "many"),
        ("other", "[1]", [1]),
    ],
)
def test_only_the_schema_types_glms_values(key, text, value):
    output = f"<tool_call>tag<arg_key>{key}</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert parse("glm47", output) == ("", "", [("tag", {key: value})])


def test_a_later_key_of_glms_may_lack_its_opener():
    output = GLM.replace("</tool_call>", "limit</arg_key><arg_value>4</arg_value></tool_call>")
    assert parse("glm47", output)[2] == [("read_file", {"path": "a", "limit": 4})]
