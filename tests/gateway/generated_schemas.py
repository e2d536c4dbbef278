"""Schemas as pydantic and zod generate them, for one property `v`, with values that the generator
itself accepts and refuses. zod's are made by data/zod/generate.mjs."""

import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

UUID = "3f2b8c1e-9d4a-4b6f-8e2d-1a7c5e9b0d34"


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(BaseModel, extra="forbid"):
    x: float
    y: float = Field(0, description="Upwards.")


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    breed: str


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Oak(BaseModel):
    kind: Literal["branch"] = "branch"
    wood: Literal["oak"] = "oak"
    parts: list["Part"] = []


class Elm(BaseModel):
    kind: Literal["branch"] = "branch"
    wood: Literal["elm"] = "elm"


Part = Annotated[
    Leaf | Annotated[Oak | Elm, Field(discriminator="wood")], Field(discriminator="kind")
]
Oak.model_rebuild()


class Tree(BaseModel):
    name: str
    children: list["Tree"]
    parent: "Tree | None" = Field(None, description="Above it.")


class Movie(TypedDict, total=False):
    title: str
    year: int


class Pair(NamedTuple):
    key: str
    count: int


@dataclass
class Span:
    start: int
    end: int


def _with(kind, **limits):
    return Annotated[kind, Field(**limits)]


PYDANTIC = {
    "str": (str, ["", 'a "b"\n</c> é ｜ 🚀'], [1]),
    "bounded": (_with(str, min_length=1, max_length=255), ["a｜b " * 63], ["", "a｜b " * 64]),
    "long": (_with(str, max_length=65535), ["a line\n" * 20], [1]),
    "pattern": (_with(str, pattern=r"^[A-Z]{2}-\d+$", max_length=6), ["AB-123"], ["AB-1234", "a"]),
    "bytes": (bytes, ["abc"], [1]),
    "secret": (pydantic.SecretStr, ["abc"], [1]),
    "path": (pathlib.Path, ["a/b.txt"], [1]),
    "int": (int, [0, -12], [1.5, "a"]),
    "positive": (pydantic.PositiveInt, [1], [0]),
    "range": (_with(int, ge=-5, lt=10, multiple_of=5), [-5, 5], [10, 3]),
    "int64": (_with(int, ge=-(2**63), le=2**63 - 1), [-(10**18), 2**62], [2**63]),
    "float": (float, [1.5, -2, 1e-07], ["a"]),
    "ratio": (_with(float, gt=0, le=1), [0.5, 1], [0, 1.01]),
    "decimal": (Decimal, [1.5, "1.50"], [[]]),
    "bool": (bool, [True, False], [2]),
    "none": (None, [None], [0]),
    "any": (Any, ["a", {"b": [1]}], []),
    "literal": (Literal["a", "b c"], ["b c"], ["c"]),
    "mixed_literal": (Literal["a", 1, None], ["a", 1, None], ["b", 2]),
    "str_enum": (Colour, ["red"], ["blue"]),
    "int_enum": (Level, [2], [3]),
    "optional": (_with(str, max_length=3) | None, ["abc", None], ["abcd"]),
    "union": (int | str | list[int], [1, "a", [2]], [{}]),
    "date": (datetime.date, ["2000-02-29"], ["1900-02-29", "May"]),
    "time": (datetime.time, ["07:08:09Z"], ["24:61:00Z"]),
    "datetime": (datetime.datetime, ["2024-05-06T07:08:09.123+02:00"], ["2024-05-06T"]),
    "timedelta": (datetime.timedelta, ["P3DT12H30M5.5S", "PT1H5S"], ["soon"]),
    "uuid": (uuid.UUID, [UUID], ["3f2b"]),
    "uuid4": (pydantic.UUID4, [UUID], [4]),
    "url": (pydantic.HttpUrl, ["https://user@example.com:8080/a?b=c#d"], ["example"]),
    "dsn": (pydantic.PostgresDsn, ["postgres://a@example.com/b"], [""]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.1"], ["192.0.2.256"]),
    "ipv6": (ipaddress.IPv6Address, ["2001:db8::1", "::ffff:192.0.2.1"], ["1::2::3"]),
    "network": (pydantic.IPvAnyNetwork, ["192.0.2.0/24"], [[]]),
    "byte_size": (pydantic.ByteSize, ["1 KiB", 5], ["big"]),
    "json_text": (pydantic.Json[list[int]], ["[1]"], [1]),
    "json_value": (pydantic.JsonValue, [{"a": [1, None]}], []),
    "list": (_with(list[int], min_length=1, max_length=2), [[1, 2]], [[], [1, 2, 3], ["a"]]),
    "matrix": (list[list[float]], [[[1.5], []]], [[1.5]]),
    "tuple": (tuple[str, int], [["a", 1]], [["a"], ["a", 1, 2]]),
    "named_tuple": (Pair, [["a", 1]], [[1, "a"]]),
    "set": (set[int], [[1, 2]], [["a"]]),
    "dict": (dict[str, int], [{}, {"a": 1}], [{"a": "b"}]),
    "bare_dict": (dict, [{"a": [1]}], [[]]),
    "small_dict": (_with(dict[str, int], max_length=1), [{"a": 1}], [{"a": 1, "b": 2}]),
    "enum_keys": (dict[Colour, int], [{"green": 1, "red": 2}], [{"blue": 1}, {"red": "a"}]),
    "date_keys": (dict[datetime.date, int], [{"2024-05-06": 1}], [{"May": 1}]),
    "pattern_keys": (dict[_with(str, pattern="^x-"), int], [{"x-a": 1}], [{"x-a": "b"}]),
    "model": (Point, [{"x": 1}, {"x": 1, "y": 2}], [{}, {"x": 1, "z": 2}]),
    "open_model": (Open, [{"name": "a", "more": 1}], [{"more": 1}]),
    "optional_model": (Point | None, [None, {"x": 1}], [{"x": "a"}]),
    "typed_dict": (Movie, [{}, {"year": 1}], [{"year": "a"}]),
    "dataclass": (Span, [{"start": 1, "end": 2}], [{"start": 1}]),
    "tagged": (
        _with(Cat | Dog, discriminator="kind"),
        [{"kind": "cat", "lives": 9}, {"kind": "puppy", "breed": "pug"}],
        [{"kind": "cat", "breed": "pug"}],
    ),
    "default_tags": (
        Part,
        [{"kind": "leaf"}, {"kind": "branch", "wood": "oak", "parts": [{"kind": "leaf"}]}],
        [{}, {"kind": "branch"}, {"kind": "branch", "wood": "oak", "parts": [{}]}],
    ),
    "tree": (
        Tree,
        [{"name": "a", "children": [{"name": "b", "children": [], "parent": None}]}],
        [{"name": "a", "children": [{}]}],
    ),
}


def _pydantic_case(name, kind, valid, invalid):
    model = pydantic.create_model("Arguments", v=(kind, ...))

    def fits(value):
        try:
            return bool(model.model_validate_json(json.dumps({"v": value})))
        except pydantic.ValidationError:
            return False

    assert all(map(fits, valid)) and not any(map(fits, invalid)), name
    schema = model.model_json_schema()
    return {"name": f"pydantic-{name}", "schema": schema, "valid": valid, "invalid": invalid}


_ZOD = pathlib.Path(__file__).parent / "data" / "zod" / "schemas.jsonl"
CASES = [
    *(_pydantic_case(name, *row) for name, row in PYDANTIC.items()),
    *map(json.loads, _ZOD.read_bytes().splitlines()),
]
