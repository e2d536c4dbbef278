import json
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_gateway import offline
from baton_gateway.events import Reply
from baton_gateway.families import taught_by
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.prompts.template import Template
from baton_gateway.reasoning import THINK_TAGS
from baton_gateway.request import Call, Conversation, Message, Tool
from tests.gateway import fuzz
from tests.gateway.harness import READ_FILE, dsml, tool
from tests.gateway.samples import CALL_FORMATS, SCHEMAS, function

NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
TOOLS = [
    Tool(each["function"])
    for each in (READ_FILE, tool("ping"), tool("tag", note=NULLABLE, size={"type": "number"}))
]
READ_A = ("read_file", {"path": "a"})
BARE = dsml("a").replace("｜DSML｜", "")
INVOKE = '<｜DSML｜invoke name="read_file">\n'
PATH_A = '<｜DSML｜parameter name="path" string="true">a'
CLOSE = "</｜DSML｜parameter>\n"
HERMES = '<tool_call>\n{"name": "read_file", "arguments": {"path": "a"}}\n</tool_call>'
V31 = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read_file<｜tool▁sep｜>"


def parse(name, output, *, thinking=False, truncated=False, constrained=False):
    syntax = Syntax(CALL_FORMATS[name], TOOLS, THINK_TAGS, thinking, constrained=constrained)
    whole = fuzz.parse(syntax, [output], truncated)
    assert fuzz.parse(syntax, output, truncated) == whole
    return whole


@pytest.mark.parametrize("case", fuzz.CASES, ids=lambda case: case["id"])
def test_each_case_at_every_chunk_size(case):
    expected = case["expect"]
    cause = (
        "length"
        if case["finish"] == "length"
        else "tool_calls"
        if expected["tool_calls"]
        else "stop"
    )
    for chunk in range(1, len(case["output"]) + 1):
        [line] = offline.parse_lines(json.dumps(case), chunk)
        result = json.loads(line)
        message = result["message"]
        calls = [call["function"] for call in message.get("tool_calls", [])]
        found = {
            "reasoning": (message["reasoning_content"] or "").strip() or None,
            "content": (message["content"] or "").strip() or None,
            "tool_calls": [call | {"arguments": json.loads(call["arguments"])} for call in calls],
        }
        assert json.dumps(found) == json.dumps(expected)  # as text, since 1 == 1.0 == True
        assert result["finish_reason"] == cause


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("deepseekv32", f"{INVOKE}{PATH_A}\n</｜DSML｜invoke>"),
        ("deepseekv32", f"{INVOKE}{PATH_A}</parameter>\n</｜DSML｜invoke>"),
        ("deepseekv32", f"{INVOKE}{PATH_A}</parameter>\n</invoke>\n</function_calls>"),
        ("deepseekv32", f"{INVOKE}{PATH_A}{CLOSE}</invoke>"),
        ("deepseekv32", f"{INVOKE}{PATH_A}{CLOSE}</｜DSML｜function_calls>"),
        ("deepseekv32", f"{INVOKE}{PATH_A}{CLOSE}"),
        ("deepseekv32", f"{INVOKE}<｜DSML｜parameter string=true name='path' >a{CLOSE}"),
        ("deepseekv32", f'{INVOKE}<｜DSML｜parameter name="path" string="false">a{CLOSE}'),
        ("deepseekv32", f'{INVOKE}{{"arguments": {{"path": "a"}}}}</｜DSML｜invoke>'),
        ("deepseekv32", dsml('{"path": "a"}', key="input")),
        ("deepseekv32", BARE.replace("<function_calls>", "").replace("</function_calls>", "")),
        ("deepseekv31", f'{V31}{{"path": "a"}}'),
        ("deepseekv31", f'{V31} ```json\n{{"path": "a"}}\n```<｜tool▁calls▁end｜>'),
        ("deepseekv3", f'{V31}{{"path": "a"}}<｜tool▁call▁end｜>'),
        ("deepseekv3", '<｜tool▁call▁begin｜>function<｜tool▁sep｜>read_file\n{"path": "a"}'),
        ("hermes", HERMES),
        ("hermes", HERMES.removesuffix("</tool_call>")),
        ("hermes", HERMES.replace("}}", "}")),
        ("hermes", HERMES.replace("arguments", "parameters")),
        ("hermes", '<tool_call>{"name": "read_file", "arguments": "{\\"path\\": \\"a\\"}"}'),
        ("granite", '<tool_call>[{"arguments": {"path": "a"}, "name": "read_file"}]'),
        ("granite", '<|tool_call|> [{"name": "read_file", "arguments": {"path": "a"}},]'),
    ],
)
def test_slips_are_recovered(name, output):
    assert parse(name, output) == ("", "", [READ_A])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("deepseekv32", f"Like this:\n```xml{BARE}\n```\n"),
        ("deepseekv32", "Like this:" + BARE.replace("\n", "\n    ")),
        ("deepseekv32", "So " + BARE.replace("\n", "") + " is the form."),
        ("deepseekv32", BARE.replace("read_file", "erase")),
        ("deepseekv32", '<invoke name="read_file"> opens a call.'),
        ("deepseekv32", f"```{dsml('a', name='$FUNCTION_NAME')}\n```"),
        ("deepseekv32", "A `<｜DSML｜function_calls>` block, or 1 < 2 <"),
        ("deepseekv32", INVOKE + PATH_A),
        ("deepseekv32", f'{INVOKE}<｜DSML｜parameter name="limit" string="false">4{CLOSE}'),
        ("deepseekv31", f'{V31}{{"path": a}}<｜tool▁call▁end｜>'),
        ("hermes", f"```\n{HERMES}\n```"),
        ("hermes", HERMES.replace("read_file", "erase")),
        ("hermes", "Calls go in <tool_call> tags: <tool_call>{}</tool_call>"),
        ("granite", '[{"name": "read_file", "arguments": {"path": "a"}}]'),
    ],
)
def test_prose_and_broken_calls_come_back_as_text(name, output):
    assert parse(name, output) == ("", output, [])


def test_text_around_calls_keeps_its_words_apart():
    assert parse("hermes", f"One.\n{HERMES}\n{HERMES}Two.\n") == (
        "",
        "One.\n\nTwo.\n",
        [READ_A] * 2,
    )


def test_a_marked_call_to_an_unknown_tool_is_for_the_client_to_refuse():
    assert parse("deepseekv32", dsml("a", name="erase")) == ("", "", [("erase", {"path": "a"})])


def test_a_line_break_within_a_json_string_is_escaped():
    assert parse("hermes", HERMES.replace('"a"', '"a\nb"'))[2] == [("read_file", {"path": "a\nb"})]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [("note", "null", None), ("note", "12", "12"), ("size", "12", 12), ("other", "[1]", [1])],
)
def test_the_schema_types_a_value_that_has_no_string_attribute(key, text, value):
    output = dsml(text, name="tag", key=key).replace(' string="true"', "")
    assert parse("deepseekv32", output)[2] == [("tag", {key: value})]


def test_a_wrapper_with_foreign_fields_stays():
    output = dsml('{"other": 1}', key="arguments").replace("true", "false")
    assert parse("deepseekv32", output)[2] == [("read_file", {"arguments": {"other": 1}})]


def test_a_call_drafted_while_reasoning_is_not_made():
    draft = f"Perhaps{dsml('b')}\nNo, the other."
    assert parse("deepseekv32", f"{draft}</think>{dsml('a')}", thinking=True) == (
        draft,
        "",
        [READ_A],
    )
    assert parse("deepseekv32", draft, thinking=True, truncated=True) == (draft, "", [])


def test_a_call_ends_reasoning_that_the_model_closes_late_or_never():
    for ending, content in (("\n</think>", ""), ("</think>Done.", "Done."), ("\nDone.", "Done.")):
        reasoning, *rest = parse("deepseekv32", f"So.{dsml('a')}{ending}", thinking=True)
        assert (reasoning.strip(), *rest) == ("So.", content, [READ_A])


@pytest.mark.parametrize("thinking", [False, True])
def test_a_model_may_open_its_own_think_block(thinking):
    assert parse("hermes", "<think>So.</think>\n\nYes.", thinking=thinking) == ("So.", "Yes.", [])


def test_under_a_grammar_only_the_exact_opener_starts_a_call():
    output = f"{BARE}</think>{BARE}"
    assert parse("deepseekv32", output, thinking=True, constrained=True) == (BARE, BARE.strip(), [])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_no_cut_shows_markup_or_yields_half_a_call(name):
    calls = [Call("", "read_file", {"path": "a", "limit": 40}), Call("", "ping", {})]
    output = "Look." + CALL_FORMATS[name].write(calls)
    wanted = [(call.name, call.arguments) for call in calls]
    for length in range(output.index(">") + 1, len(output)):
        _, content, found = parse(name, output[:length], truncated=True)
        assert found == wanted[: len(found)]
        assert content.rstrip() == "Look.", output[:length]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_long_string_argument_streams_as_it_is_written(name):
    output = CALL_FORMATS[name].write([Call("", "read_file", {"path": "x" * 500 + "END"})])
    events = Parser(Syntax(CALL_FORMATS[name], TOOLS)).feed(output[: output.index("END")])
    assert Reply(events).joined("call") == '{"path": "' + "x" * 500


_TRICKY = ["</parameter>", "</think>", "</tool_call>", "```", "\n", " ", '"', "\\", "}", "<", "1"]
_strings = st.lists(st.text(max_size=5) | st.sampled_from(_TRICKY), max_size=6).map("".join)
_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | _strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_strings, inner, max_size=3),
    max_leaves=6,
)
# DSML has no escapes, so a top-level name cannot hold the quote that ends it, or a line break.
_names = _strings.map(lambda name: name.replace('"', "").replace("\n", ""))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(st.dictionaries(_names, _values, max_size=4), min_size=1, max_size=3), st.integers()
)
def test_any_arguments_survive_writing_and_reading_under_any_split(arguments, seed):
    for call_format in CALL_FORMATS.values():
        output = call_format.write([Call("", "ping", each) for each in arguments])
        syntax = Syntax(call_format, TOOLS, THINK_TAGS)
        found = fuzz.parse(syntax, fuzz.split(output, random.Random(seed)))
        assert json.dumps(found) == json.dumps(["", "", [["ping", each] for each in arguments]])


def test_mangled_output_breaks_nothing():
    for seed in range(500):
        fuzz.check(seed)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("name", "head", "unit"),
    [
        ("deepseekv32", INVOKE + PATH_A, "</ \n"),
        ("deepseekv32", "", "\n<function_calls>\n<invoke "),
        ("deepseekv32", "", dsml("a")),
        ("deepseekv32", "<｜DSML｜function_calls>", " "),
        ("glm47", "<tool_call>read_file<arg_key>path</arg_key><arg_value>", "</arg_value>a"),
        ("kimi_k2", "", "<|tool_call_begin|>x"),
        ("hermes", "", '<tool_call>{"a": "'),
        ("deepseekv31", V31 + "{", " "),
    ],
)
def test_work_is_linear_in_the_output(name, head, unit, thinking):
    def calls_made(repeats):
        made = []
        sys.setprofile(lambda *_: made.append(None))
        try:
            fuzz.parse(
                Syntax(CALL_FORMATS[name], TOOLS, THINK_TAGS, thinking), [head, *[unit] * repeats]
            )
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls_made(400) < 4.2 * calls_made(100)


@pytest.mark.parametrize("name", sorted(CALL_FORMATS.keys() - {"kimi_k2"}))  # it has none
def test_a_description_shows_every_tool_and_the_syntax_that_is_read(name):
    tools = [Tool(function(each, SCHEMAS[each])["function"]) for each in ("choices", "nested")]
    description = CALL_FORMATS[name].describe([*tools, Tool({"name": "100% {bare}"})])
    assert CALL_FORMATS[name].openers[0] in description
    assert all(word in description for word in ("choices", "°C", "maxItems", "100% {bare}"))
    assert taught_by(description) is CALL_FORMATS[name]


def test_hermes_tools_are_described_as_qwen_s_template_does(public_data):
    source = (public_data / "templates" / "qwen2_5.jinja").read_text()
    tools = [Tool(function(name, schema)["function"]) for name, schema in SCHEMAS.items()]
    prompt = Template(source, "qwen", {}).render(Conversation([Message("user")], tools))
    assert f"\n\n{CALL_FORMATS['hermes'].describe(tools)}<|im_end|>" in prompt
