"""The gateway writes a grammar, the engine walks it at random, and jsonschema judges the result."""

import json

import jsonschema
import pytest

from baton_core.errors import RequestError
from tests.gateway.constraining import VOCABULARIES, allowed, small_vocabulary, vocabulary_fixture
from tests.gateway.harness import EOS, READ_FILE, dsml, encode
from tests.gateway.samples import CALL_FORMATS, SCHEMAS, function

TOOLS = [function(name, schema, strict=True) for name, schema in SCHEMAS.items()]
SMALL = small_vocabulary()
# Each format on the small vocabulary, and on one with its own control tokens.
PAIRS = [
    *(("small", name) for name in CALL_FORMATS),
    ("deepseek", "deepseekv32"),
    ("deepseek-flagged", "deepseekv32"),
    ("deepseek", "deepseekv4"),
    ("deepseek", "deepseekv31"),
    ("tagged", "glm47"),
    ("tagged", "kimi_k2"),
]

vocabulary = vocabulary_fixture(*VOCABULARIES)


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize(("vocabulary", "call_format"), PAIRS, indirect=["vocabulary"])
def test_a_named_tool_is_called_once_with_valid_arguments(vocabulary, call_format, name):
    named = {"type": "function", "function": {"name": name}}
    seeds = 2 if vocabulary is SMALL else 1
    for seed in range(seeds * 3 if call_format == "deepseekv32" else seeds):
        plan = vocabulary.plan(call_format, tools=TOOLS, tool_choice=named, thinking=seed % 2 == 0)
        reply = vocabulary.walk(plan, seed)
        assert ([call.name for call in reply.calls], reply.joined("text")) == ([name], "")
        jsonschema.validate(json.loads(reply.calls[0].text), SCHEMAS[name])


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(("vocabulary", "call_format"), PAIRS, indirect=["vocabulary"])
def test_required_makes_valid_calls_and_several_only_if_allowed(vocabulary, call_format, parallel):
    plan = vocabulary.plan(
        call_format, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel
    )
    replies = [vocabulary.walk(plan, seed) for seed in range(12 if parallel else 4)]
    for reply in replies:
        assert reply.finish.cause == "tool_calls"
        for call in reply.calls:
            jsonschema.validate(json.loads(call.text), SCHEMAS[call.name])
    assert any(len(reply.calls) > 1 for reply in replies) == parallel


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("vocabulary", ["small", "deepseek"], indirect=True)
def test_a_response_format_binds_the_answer_and_not_the_reasoning(vocabulary, name):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMAS[name]}}
    plan = vocabulary.plan(response_format=response_format, thinking=True)
    replies = [vocabulary.walk(plan, seed) for seed in range(4)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.joined("text")), SCHEMAS[name])
    assert any(reply.joined("reasoning") for reply in replies)


def test_dsml_is_enforced_as_the_model_writes_it(vocabulary):
    plan = vocabulary.plan(tools=[READ_FILE], tool_choice="required", thinking=True)
    assert vocabulary.accepts(plan, "Free {text}.</think>" + dsml('a "b"\n</x>', "c"))
    assert not vocabulary.accepts(plan, "</think>Just words.")
    assert not vocabulary.accepts(plan, "</think>" + dsml("a", name="other"))
    assert not vocabulary.accepts(plan, "</think>" + dsml("a", key="limit"))


def test_a_strict_tool_leaves_the_choice_to_the_model(vocabulary):
    plan = vocabulary.plan(
        tools=[function("read_file", READ_FILE["function"]["parameters"], strict=True)]
    )
    assert vocabulary.accepts(plan, "No call, 1 < 2.")
    assert vocabulary.accepts(plan, "A call." + dsml("a"))
    assert not vocabulary.accepts(plan, "A call." + dsml("a", key="other"))
    assert vocabulary.plan(tools=[READ_FILE]).choices[0].grammar is None


def test_a_response_format_still_lets_the_model_call_a_tool(vocabulary):
    plan = vocabulary.plan(tools=[READ_FILE], response_format={"type": "json_object"})
    assert vocabulary.accepts(plan, '{\n  "a": 1\n}')
    assert vocabulary.accepts(plan, dsml("a"))
    assert not vocabulary.accepts(plan, "[1]")
    assert not vocabulary.accepts(plan, "{" + " " * 100 + "}")


def test_masks_look_ahead_through_drafts_and_leave_no_trace():
    x = encode("X")
    y = encode("Y")
    z = encode("Z")
    constraint = SMALL.grammars.compile("start: /[XY]/ /[YZ]/ /[XZ]/?")
    first, second, third = masks = constraint.masks(x + y)
    assert {len(mask) for mask in masks} == {-(-SMALL.model.vocab_size // 32) * 4}
    assert (list(allowed(second)), list(allowed(third))) == (y + z, sorted([EOS, *x, *z]))
    assert constraint.masks(z + y) == [first]
    assert constraint.masks(x + x) == [first, second]
    for ending in ([EOS], z):
        assert constraint.masks(x + y + ending + x) == masks
        assert not constraint.finished
    for token in x + y + z:
        constraint.advance(token)
    assert constraint.finished


def test_a_bad_grammar_or_token_is_a_request_error():
    with pytest.raises(RequestError, match="cannot be constrained"):
        SMALL.grammars.compile("start: undefined")
    with pytest.raises(RequestError, match="cannot be constrained"):
        SMALL.grammars.compile('start: "X"').advance(encode("Y")[0])


def test_a_grammar_that_needs_too_much_work_fails_instead_of_stalling():
    rules = "\n".join(f"r{i}: r{i} r{i} | /[a-z ]/" for i in range(100))
    with pytest.raises(RequestError, match="cannot be constrained"):
        constraint = SMALL.grammars.compile(
            f"start: {' | '.join(f'r{i}' for i in range(100))}\n{rules}"
        )
        for token in encode("a") * 200:
            constraint.masks([])
            constraint.advance(token)
