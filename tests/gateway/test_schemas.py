"""What is enforced of a schema, what is relaxed, and what is refused."""

import datetime
import ipaddress
import random
import re
from dataclasses import replace

import pytest

from baton_core.errors import RequestError
from baton_gateway.grammars import budget, rewriting, schemas
from baton_gateway.grammars.formats import FORMATS
from baton_gateway.grammars.value_types import value_types
from tests.gateway import schema_fuzz
from tests.gateway.constraining import (
    VOCABULARIES,
    small_vocabulary,
    vocabulary_fixture,
    written,
)
from tests.gateway.samples import chain, function, many_patterns

vocabulary = vocabulary_fixture(*VOCABULARIES)
in_each_syntax = pytest.mark.parametrize("place", ["response_format", "deepseekv32", "hermes"])


def holding(value, required=True, **others):
    """`v` beside a property that shows whether the rest is still enforced."""
    properties = {"v": value, "n": {"type": "integer", "maximum": 9}}
    names = ["v", "n"] if required else ["n"]
    return {"type": "object", "properties": properties, "required": names, **others}


def admits(schema, place, strict, **arguments):
    vocabulary = small_vocabulary()
    return vocabulary.accepts(
        vocabulary.plan_with(schema, place, strict), written(place, arguments)
    )


UNENFORCEABLE = [
    ("pattern", {"type": "string", "pattern": "^(?!-)[a-z-]{1,6}$"}, "a"),
    ("pattern", {"type": "string", "pattern": r"\bword\b"}, "word"),
    ("pattern", {"type": "string", "pattern": "(unclosed"}, "a"),
    ("type", {"type": "any"}, [1]),
    ("type", {"type": ["string", "undefined"]}, "a"),
    ("$ref", {"$ref": "#/$defs/Missing"}, "a"),
    ("$ref", {"$ref": "https://example.com/schema.json"}, 1),
    ("$ref", {"$ref": "#/properties/v"}, 1),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1]),
    ("not", {"not": {"const": 1}}, 2),
    ("if", {"if": {"type": "string"}, "then": {"minLength": 1}}, "a"),
    ("minimum", {"type": "integer", "minimum": "1"}, 1),
    ("minimum", {"type": "integer", "minimum": 2**63}, 2**63),
    ("multipleOf", {"type": "number", "multipleOf": 1 / 3}, 1),
    ("const", {"const": 2**63 + 1}, 2**63 + 1),
    ("required", {"type": "object", "required": True}, {}),
    ("patternProperties", many_patterns(600) | {"additionalProperties": False}, {"k1_": 1}),
]


@in_each_syntax
@pytest.mark.parametrize(("keyword", "schema", "value"), UNENFORCEABLE, ids=lambda x: f"{x!s:.30}")
def test_what_cannot_be_enforced_is_relaxed_alone_or_refused_by_name(place, keyword, schema, value):
    assert admits(holding(schema), place, False, v=value, n=9)
    assert not admits(holding(schema), place, False, v=value, n=10)
    owner = "response_format" if place == "response_format" else "the tool 'f'"
    with pytest.raises(RequestError, match=f"{owner} at 'v.* keyword '{re.escape(keyword)}'"):
        small_vocabulary().plan_with(holding(schema), place)


NOTHING_FITS = [
    False,
    {"not": {}},
    {"enum": []},
    {"type": "object", "enum": ["A", "B"]},
    {"type": "string", "const": 1},
    {"type": "string", "minLength": 3, "maxLength": 2},
    {"type": "integer", "minimum": 3, "exclusiveMaximum": 3},
    {"type": "array", "minItems": 1, "items": False},
    {"allOf": [{"type": "string"}, {"type": "integer"}]},
    {"anyOf": [False, {"enum": []}]},
    {"type": "object", "minProperties": 2, "maxProperties": 1},
    {"type": "integer", "minimum": 0.2, "maximum": 0.8},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 1},
    {"const": "long", "maxLength": 3},
    {"enum": [1, 2], "minimum": 3},
    {"type": "array", "minItems": 2, "prefixItems": [{}, False]},
    {"type": "object", "required": ["a", "b"], "maxProperties": 1},
    {"type": "string", "anyOf": [{"const": 1}, {"type": "null"}]},
    {"type": "string", "$ref": "#/properties/n"},
    {"$ref": "#/$defs/Never"},
]


@in_each_syntax
@pytest.mark.parametrize("never", NOTHING_FITS, ids=str)
def test_a_property_that_nothing_fits_is_left_out_if_it_is_optional(place, never):
    definitions = {"$defs": {"Never": {"type": "null", "const": 1}}}
    for strict in (False, True):
        assert admits(holding(never, False, **definitions), place, strict, n=1)
        assert not admits(holding(never, False, **definitions), place, strict, v="A", n=1)
    assert admits(holding(never, **definitions), place, False, v="A", n=1)
    with pytest.raises(RequestError, match="nothing fits its 'required' property 'v'"):
        small_vocabulary().plan_with(holding(never, **definitions), place)


ENFORCED = [
    ({"type": "string", "format": "uuid4", "pattern": "^a"}, "ab", "b"),
    ({"type": "integer", "format": "int32", "required": True, "x-order": 1}, 1, "a"),
    ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**60, -1),
    ({"type": "string", "maxLength": 2**53 - 1}, "a", 1),
    ({"type": "number", "minimum": 0.2, "exclusiveMaximum": 0.8}, 0.5, 0.8),
    ({"type": "number", "allOf": [{"enum": [1, 2.5, 3]}], "maximum": 2.5}, 2.5, 3),
    ({"type": "array", "uniqueItems": False, "maxItems": 1.0}, [1], [1, 1]),
    ({"propertyNames": {"type": "string"}, "additionalProperties": False}, {}, {"a": 1}),
    ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"yx": 1}),
    ({"type": "object", "propertyNames": False}, {}, {"a": 1}),
    ({"$ref": "#small", "$defs": {"a": {"$anchor": "small", "maximum": 1}}}, 1, 2),
    ({"$id": "urn:a", "$ref": "#/$defs/a~1b%20", "$defs": {"a/b ": {"maximum": 1}}}, 1, 2),
    ({"anyOf": [{"type": "null"}, {"items": {"$ref": "#/properties/v/anyOf/0"}}]}, [None], [1]),
]


@in_each_syntax
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED, ids=lambda x: f"{x!s:.40}")
def test_unusual_spellings_are_enforced(place, strict, schema, valid, invalid):
    assert admits(holding(schema), place, strict, v=valid, n=1)
    assert not admits(holding(schema), place, strict, v=invalid, n=1)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^(?!\.)(?!.*\.\.)[a-z.]+$", ["a.b", "a."], [".a", "a..b"]),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", ["-1.5", ".5"], ["", "-.", "a"]),
    ],
    ids=["zod's emails", "pydantic's decimals"],
)
def test_the_lookaheads_of_other_generator_releases_are_enforced(pattern, valid, invalid):
    schema = holding({"type": "string", "pattern": pattern})
    for value in valid + invalid:
        assert admits(schema, "deepseekv32", True, v=value, n=1) == bool(re.search(pattern, value))
        assert bool(re.search(pattern, value)) == (value in valid)


@in_each_syntax
def test_additional_properties_at_the_top_level(place):
    def with_others(others, **arguments):
        schema = {"properties": {"id": {"type": "integer"}}, "additionalProperties": others}
        return admits(schema | {"required": ["id"]}, place, True, **arguments)

    assert with_others(True, id=1, shelf="top", ids=[1, {"a": None}])
    assert not with_others(True, id="a")
    assert not with_others(True, shelf="top")
    assert with_others({"type": "string"}, id=1, shelf="top")
    assert not with_others({"type": "string"}, id=1, shelf=2)
    assert not with_others(False, id=1, shelf="top")


def text_of(length):
    line = 'Lines "of" text, <b>标题｜Daily</b> é 🚀\n'
    return (line * (length // len(line) + 1))[:length]


@pytest.mark.parametrize("place", ["deepseekv32", "deepseekv31"])
@pytest.mark.parametrize(
    ("least", "most"), [(0, 1), (0, 101), (0, 255), (200, 300), (900, 100_000)]
)
def test_a_bounded_string_takes_any_text_of_its_lengths(vocabulary, place, least, most):
    schema = holding({"type": "string", "minLength": least, "maxLength": most})
    plan = vocabulary.plan_with(schema, place)
    lengths = {least: True} | ({most: True, most + 1: False} if most < 1000 else {})
    for length, fits in (lengths | ({least - 1: False} if 0 < least < 900 else {})).items():
        assert vocabulary.accepts(plan, written(place, {"v": text_of(length), "n": 1})) == fits


def test_a_raw_string_cannot_hold_a_tag(vocabulary):
    for schema in ({"type": "string"}, {"type": "string", "maxLength": 99}):
        plan = vocabulary.plan_with(holding(schema), "deepseekv32")
        for value, fits in (
            ("｜DS｜DSM", True),
            ("｜｜DSML｜", False),
            ("<｜DSML｜invoke ", False),
        ):
            assert vocabulary.accepts(plan, written("deepseekv32", {"v": value, "n": 1})) == fits


def test_only_a_worker_finds_some_faults_and_then_names_the_tool_or_falls_back():
    vocabulary = small_vocabulary()
    empty = holding({"type": "string", "pattern": "^abc$", "maxLength": 2})
    with pytest.raises(RequestError, match="The schema of the tool 'f' cannot be compiled: Unsat"):
        vocabulary.compile(vocabulary.plan_with(empty, "deepseekv32"))
    tools = [function("f", empty), function("g", holding({}, False), strict=True)]
    plan = vocabulary.plan(tools=tools, tool_choice="required")
    plan.choices[0] = replace(plan.choices[0], grammar=plan.choices[0].fallback_grammar)
    for name, n, fits in (("f", 10, True), ("g", 9, True), ("g", 10, False)):
        call = written("deepseekv32", {"n": n}).replace('name="f"', f'name="{name}"')
        assert vocabulary.accepts(plan, call) == fits


@in_each_syntax
def test_a_keyword_beside_a_recursive_reference_is_relaxed_alone(place):
    schema = holding({"$ref": "#", "maxProperties": 5}, required=False)
    assert admits(schema, place, False, v={"n": 1}, n=1)
    assert not admits(schema, place, False, v={"n": 10}, n=1)


def test_a_long_chain_of_references_is_followed_without_recursion():
    rewritten = rewriting.rewrite(chain(3000), budget.Budget(), strict=True)
    assert len(rewritten["$defs"]) == 3001


@pytest.mark.parametrize("limit", ["MOST_PARTS", "MOST_CHARACTERS"])
def test_schemas_beyond_a_limit_are_refused_only_if_strict(monkeypatch, limit):
    monkeypatch.setattr(budget, limit, 3000)
    schema = {"properties": {f"p{i}": {"maximum": i} for i in range(3000)}}
    assert admits(schema, "deepseekv32", False, p1=2)
    with pytest.raises(RequestError, match="limit of 3000") as refused:
        small_vocabulary().plan_with(schema, "deepseekv32")
    assert refused.value.field == "tools"


def test_every_walk_of_a_schema_counts_against_the_limit():
    properties = {f"p{i}": {"$ref": "#/$defs/a"} for i in range(1000)}
    endless = {"properties": properties, "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}}
    with pytest.raises(RequestError, match="limit of 50000 parts"):
        small_vocabulary().plan_with(endless, "deepseekv32")


def test_the_parser_s_questions_of_a_schema_take_bounded_work():
    looked_at = []

    class Counted(dict):
        def get(self, key, default=None):
            looked_at.append(key)
            return super().get(key, default)

    recursive = {"$defs": {"a": Counted(anyOf=[{"$ref": "#/$defs/a"}] * 4)}}
    assert value_types({"$ref": "#/$defs/a"}, recursive) == schemas.TYPES
    assert value_types({"anyOf": [Counted(type="null")] * 10_000}, {}) == schemas.TYPES
    assert 100 < len(looked_at) < 1000


def _parses(parse, text):
    try:
        parse(text)
    except ValueError:
        return False
    return True


def test_formats_agree_with_python_s_parsers():
    rng = random.Random(0)
    years = ("1900", "2000", "2023", "2024")
    dates = [f"{y}-{m:02}-{d:02}" for y in years for m in range(14) for d in range(33)]
    groups = ["", "", "1", "ab", "FFFF", "0", "12345"]
    addresses = [
        ":".join([*rng.choices(groups, k=rng.randint(1, 8)), rng.choice([*groups, "1.2.3.4"])])
        for _ in range(20_000)
    ]
    for name, parse, texts in (
        ("date", datetime.date.fromisoformat, dates),
        ("ipv6", ipaddress.IPv6Address, addresses),
    ):
        matching = [text for text in texts if re.fullmatch(FORMATS[name], text)]
        assert matching == [text for text in texts if _parses(parse, text)]
        assert len(matching) > 1000


async def test_fuzzed_schemas_crash_nothing():
    with schema_fuzz.start_compiler() as compiler:
        outcomes = {await schema_fuzz.check(seed, compiler) for seed in range(60)}
    assert outcomes >= {"enforced", "refused"}
