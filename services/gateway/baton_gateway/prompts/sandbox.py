"""The Jinja environment that transformers gives chat templates, made to see through quoting.

A template may search a message for `</think>`, to strip old reasoning. The tag is quoted there, so
each search is given the tag as that text spells it. Whatever the template keeps is still quoted.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_gateway.tokenizer import QUOTE, unquote

_NOT_ASCII = re.compile(f"[^\\x00-\\x7f{QUOTE}]")
# The methods of `str` whose first argument is a text to look for.
_SEARCHES = {
    "count", "endswith", "find", "index", "partition", "removeprefix", "removesuffix", "replace",
    "rfind", "rindex", "rpartition", "rsplit", "split", "startswith",
}  # fmt: skip


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters.update(tojson=_to_json, replace=_replace, as_spelled_in=_as_spelled_in)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def load(self, source: str, variables: dict[str, str]) -> jinja2.Template:
        tree = self.parse(source)
        for test in list(tree.find_all(nodes.Compare)):  # `in` has no hook at run time
            operand = test.ops[0]
            if operand.op in ("in", "notin"):
                test.expr = nodes.Filter(test.expr, "as_spelled_in", [operand.expr], [], None, None)
        tree.set_environment(self)
        return self.from_string(tree, globals=variables)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """One of Kimi's templates queues its calls' ids. A template is given only copies."""
        is_queueing = isinstance(obj, list) and attr in ("append", "pop")
        return is_queueing or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args and function.__name__ in _SEARCHES:
            args = (_as_spelled_in(args[0], text), *args[1:])
        return super().call(context, function, *args, **kw)


class _GenerationTag(Extension):
    """`{% generation %}` marks what to train on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _as_spelled_in(sought: Any, text: Any) -> Any:
    """`sought`, with the quoting that it has in `text`."""
    if not (isinstance(sought, str) and isinstance(text, str)):
        return sought
    if sought in text or sought not in unquote(text):
        return sought
    found = re.search("".join(f"{re.escape(character)}{QUOTE}*" for character in sought), text)
    return found[0] if found else sought


def _replace(value: object, old: object, new: object, count: int | None = None) -> str:
    text = str(value)
    return text.replace(_as_spelled_in(str(old), text), str(new), -1 if count is None else count)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, **options)
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
