"""Sends odd schemas through the gateway and a worker's grammar processes, and walks what compiles.

For a long run: python -m tests.gateway.schema_fuzz SECONDS [SEED]
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from fractions import Fraction

import jsonschema
import referencing.exceptions

from baton_core.errors import RequestError
from baton_decode.grammars.compiler import Compiler
from tests.gateway.constraining import PLACES, arguments_in, small_vocabulary
from tests.gateway.harness import V32

_NAMES = ["a", "b", "ab", "x-1", "", 'q"', "é\n", "$ref", "｜DSML｜", "a/b~"]
_NUMBERS = [0, 1, -1, 2, 3, 7, 255, 0.5, -0.25, 1e-9, 2**31, 2**53 + 1, -(2**63), 10**30, 1e308]
_SIZES = [0, 0, 1, 1, 2, 3, 5, 3.0, 255, 5000, 2**32]
_VALUES = [*_NAMES, *_NUMBERS[:9], 2**53 + 1, None, True, False, [], [1, "a"], {}, {"a": [None]}]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_FORMATS = ["date", "time", "duration", "email", "ipv6", "uri", "uuid", "uuid4", "int64"]
_PATTERN_PARTS = [
    *'ab.^$|()*+?-/"{}[]\\',
    *(r"\d", r"\w", r"\b", r"\1", r"\.", "[a-c]", "[^a]", r"[\w-.]", "(a|b)", "(?:a|$)", "é"),
    *("(?=a)", "(?!a)", "(?<=a)", "{2}", "{1,3}", "{3,1}", "{,2}", "(?i)", "[z-a]", "a", "b"),
]
_REFERENCES = ["#", "#/$defs/A", "#/$defs/B", "#/properties/a", "#/nowhere", "other.json", "#top"]


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.oddness = self.rng.choice([0, 0, 0.03, 0.15])

    def root(self):
        rng = self.rng
        definitions = {name: self.schema(2) for name in "AB"}
        if rng.random() < 0.02:  # long or branching chains of references
            count = rng.choice([30, 300, 1500])
            keys = rng.choice(["a", "ab"])
            beside = rng.choice([{}, {"type": "object"}, {"maxProperties": 9}])
            for index in range(count):
                link = {"$ref": f"#/$defs/{index + 1}"} | beside
                definitions[str(index)] = {"properties": dict.fromkeys(keys, link)}
            definitions |= {"A": {"$ref": "#/$defs/0"}, str(count): {}}
        return self.typed("object", 3) | {"$defs": definitions}

    def schema(self, depth):
        rng = self.rng
        if rng.random() < self.oddness:
            return rng.choice(_VALUES)
        kinds = ["typed"] * 8 + ["enum", "const", "$ref", "$ref", "several", "true", "false"]
        match rng.choice(kinds + ["anyOf", "allOf", "oneOf"] * (depth > 0)):
            case "typed":
                return self.typed(rng.choice(_TYPES), depth)
            case "several":
                first, second = rng.sample(_TYPES, 2)
                merged = self.typed(first, depth) | self.typed(second, depth)
                return merged | {"type": [first, second]}
            case "true" | "false" as word:
                return word == "true"
            case "enum":
                part = {"enum": rng.sample(_VALUES, rng.randint(0, 4))}
            case "const":
                part = {"const": rng.choice(_VALUES)}
            case "$ref":
                part = {"$ref": rng.choice(_REFERENCES if self.oddness else _REFERENCES[:3])}
            case keyword:
                part = {keyword: [self.schema(depth - 1) for _ in range(rng.randint(1, 3))]}
        return part | (self.typed(rng.choice(_TYPES), 0) if rng.random() < 0.2 else {})

    def typed(self, name, depth):
        rng = self.rng

        def inner():
            return self.schema(depth - 1) if depth > 0 else rng.choice([True, {"type": "null"}])

        def size():
            return rng.choice(_SIZES)

        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        numeric = dict.fromkeys(bounds, lambda: rng.choice(_NUMBERS))
        makers = {
            "string": {
                **dict.fromkeys(("minLength", "maxLength"), size),
                "pattern": self.pattern,
                "format": lambda: rng.choice(_FORMATS),
            },
            "integer": numeric,
            "number": numeric,
            "array": {
                **dict.fromkeys(("minItems", "maxItems"), size),
                "items": inner,
                "prefixItems": lambda: [inner(), inner()],
            },
            "object": {
                "required": lambda: rng.sample(_NAMES[:4], rng.randint(0, 2)),
                "additionalProperties": inner,
            },
        }.get(name, {})
        schema = {"type": name} | {
            key: make() for key, make in makers.items() if rng.random() < 0.3
        }
        if name == "object":
            names = rng.sample(_NAMES[: 10 if self.oddness else 4], rng.randint(0, 3))
            schema["properties"] = {each: inner() for each in names}
            rare = {
                **dict.fromkeys(("minProperties", "maxProperties"), size),
                "patternProperties": lambda: {self.pattern(): inner(), "^x-": inner()},
                "propertyNames": lambda: self.typed("string", 0),
            }
            schema |= {key: make() for key, make in rare.items() if rng.random() < 0.04}
        if rng.random() < self.oddness * 2:
            keyword = rng.choice([*makers, "type", "not", "uniqueItems", "$id", "$anchor", "anyOf"])
            schema[keyword] = rng.choice([*_VALUES, "any", "top"])
        return schema

    def pattern(self):
        body = "".join(self.rng.choices(_PATTERN_PARTS, k=self.rng.randint(0, 4)))
        return self.rng.choice(["^", ""]) + body + self.rng.choice(["$", ""])


async def check(seed, compiler):
    """Only a strict schema is refused, no reply dies, and a strict reply fits."""
    generator = Generator(seed)
    vocabulary = small_vocabulary()
    schema = generator.root()
    place = generator.rng.choice([*PLACES, "deepseekv32", "deepseekv32"])
    strict = generator.rng.random() < 0.5
    outcome = "enforced"
    try:
        plan = vocabulary.plan_with(schema, place, strict)
        try:
            matcher = await compiler.matcher(plan.choices[0].grammar)
        except RequestError:
            if strict:
                raise
            matcher = await compiler.matcher(plan.choices[0].fallback_grammar)
            outcome = "loosened"
    except RequestError:
        assert strict, (seed, schema)
        return "refused"
    with closing(matcher):
        constraint = _Blocking(matcher, asyncio.get_running_loop())
        reply = await asyncio.to_thread(vocabulary.walk, plan, seed, 200, constraint)
    if reply:
        arguments = arguments_in(reply, place, object_pairs_hook=_Object)
        if strict:
            _validate(arguments, schema)
    return outcome


class _Blocking:
    """A grammar process, as a walk on another thread can use it."""

    def __init__(self, matcher, loop):
        self.finished = False
        self._matcher, self._loop = matcher, loop

    def masks(self, drafts):
        return self._call([], drafts).masks

    def advance(self, token):
        self.finished = self._call([token], None).is_finished

    def _call(self, tokens, drafts):
        advancing = self._matcher.advance(tokens, drafts)
        return asyncio.run_coroutine_threadsafe(advancing, self._loop).result()


def _validate(value, schema):
    """By jsonschema, where it can judge: it has no rule for a wrong schema or an endless one."""
    unjudged = (jsonschema.SchemaError, referencing.exceptions.Unresolvable, RecursionError)
    with suppress(*unjudged):
        jsonschema.validate(value, schema, _Validator, registry=referencing.Registry())


def _multiple_of(validator, step, value, schema):
    """In decimal, as JSON is written. jsonschema's floats find 0.3 no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is no multiple of {step}")


class _Object(dict):
    def __init__(self, pairs):
        super().__init__(pairs)
        self.names_written = len(pairs)


def _min_properties(validator, fewest, value, schema):
    """A name that is written twice counts twice, as the manual says."""
    if isinstance(value, _Object) and value.names_written < fewest:
        yield jsonschema.ValidationError(f"{value} has fewer than {fewest} properties")


_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of, "minProperties": _min_properties}
)


def start_compiler():
    model = small_vocabulary().model
    return closing(Compiler(V32, model.vocab_size, model.eos_tokens))


async def _run(seconds, seed):
    outcomes = Counter()
    deadline = time.monotonic() + seconds
    with start_compiler() as compiler:
        while time.monotonic() < deadline:
            try:
                outcomes[await check(seed, compiler)] += 1
            except Exception as error:
                outcomes["FAILED"] += 1
                print(f"seed {seed}: {error!r:.300}")
            seed += 1
    print(json.dumps(outcomes), f"up to seed {seed}")
    return outcomes["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(asyncio.run(_run(float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)))
