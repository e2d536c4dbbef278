"""Schemas of the kinds that real tools have, and of some that are dear to compile."""

from baton_gateway.families import call_formats

CALL_FORMATS = call_formats()


def function(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def linked(count, link, last):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": last}}


def chain(count):
    return linked(count, lambda to: {"type": "object", "properties": {"p": to}}, {})


def many_patterns(count, start="k"):
    return {"type": "object", "patternProperties": {f"^{start}{i}_": {} for i in range(count)}}


def _object(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


_SHORT = {"type": "string", "maxLength": 12}
_SMALL = {"type": "integer", "minimum": -5, "maximum": 99}

SCHEMAS = {
    "nothing": _object(),
    "free_text": _object(path={"type": "string"}, limit=_SMALL, optional=["limit"]),
    "all_optional": _object(a=_SHORT, ab={"type": "boolean"}, optional=["a", "ab"]),
    "choices": _object(
        unit={"type": "string", "enum": ["°C", "°F", 'say "x"', "", "1"]},
        mixed={"enum": ["one", 1, None]},
        fixed={"const": "v1"},
    ),
    "nullable": _object(
        note={"type": ["string", "null"], "minLength": 2, "maxLength": 8},
        side={"type": ["string", "null"], "enum": ["left", "right"]},
        size={"anyOf": [_SMALL, _SHORT], "description": "Either."},
    ),
    "patterns": _object(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        day={"type": "string", "format": "date"},
        ratio={"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    ),
    "nested": _object(
        steps={"type": "array", "items": _object(title=_SHORT), "minItems": 1, "maxItems": 3}
    ),
    "references": _object(colour={"$ref": "#/$defs/Colour"}, tree={"$ref": "#/$defs/Tree"})
    | {
        "$defs": {
            "Colour": {"type": "string", "enum": ["red", "green"]},
            "Tree": _object(child={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Tree"}]}),
        }
    },
    "either.shape": {"type": "object", "anyOf": [_object(id=_SMALL), _object(name=_SHORT)]},
    "mapping": {
        "type": "object",
        "properties": {},
        "additionalProperties": _SMALL,
        "maxProperties": 2,
    },
    "odd_keys": _object(**{"größe": _SMALL, 'a "b"': _SHORT}),
}
