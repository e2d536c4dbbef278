"""Splits a command's words into flags, their values and the model.

argparse and Click stop at the first problem, and each lacks some of the forms that the peers take.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from baton_cli.flags.spellings import SPELLINGS, full_spelling
from baton_cli.peers.rules import Flag, Takes
from baton_cli.peers.values import boolean, vllm_size

# Given a flag and the word that would be its value: how many of the two are the command's own.
OwnWords = Callable[[str, str], int]

_SECRET = re.compile(r"key|secret|password|hf-token|url")


@dataclass
class Given:
    spelling: str
    flag: Flag
    value: Any  # a bool for a switch, a list of texts for a flag that takes several, or a text
    where: str = ""  # in a file


@dataclass
class Arguments:
    flags: list[Given] = field(default_factory=list)
    model: str | None = None
    shown_model: str = ""  # for messages, since a stray word may be half of a secret
    own: list[str] = field(default_factory=list)  # the command's own options, such as --json
    problems: list[str] = field(default_factory=list)
    _dotted: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, spelling: str, keys: str, values: list[str], where: str = "") -> None:
        """`keys` is what followed the flag's name in vLLM's form `--flag.key.key VALUE`."""
        flag, is_on = SPELLINGS[spelling]
        value: Any = values if flag.takes.is_list else "".join(values)
        if flag.takes is Takes.NOTHING:
            value = _switch(spelling, values) == is_on
        elif not values and flag.takes is Takes.OPTIONAL:
            value = "true"
        elif not values and flag.takes is not Takes.ANY:
            raise ValueError(f"{spelling} needs a value")
        if keys:
            if flag.takes is not Takes.ONE:
                raise ValueError(f"{spelling} does not take JSON, and so has no key {keys}")
            value = json.dumps(_with_key(self._dotted.setdefault(spelling, {}), keys, value))
        self.flags.append(Given(spelling, flag, value, where))

    def last(self, *names: str) -> Given | None:
        return next((each for each in reversed(self.flags) if each.flag.name in names), None)


def split_words(words: Iterable[str], own_words: OwnWords = lambda name, value: 0) -> Arguments:
    arguments = Arguments()
    rest = deque(words)
    previous = ""
    while rest:
        word = rest.popleft()
        if word == "--":
            for each in rest:
                _take_model(arguments, each, previous)
            break
        if not _is_flag(word):
            _take_model(arguments, word, previous)
            continue
        name, has_value, attached = _usual_form(word).partition("=")
        following = rest[0] if rest else ""
        if taken := own_words(name, attached if has_value else following):
            arguments.own.append(word)
            if taken > 1 and not has_value and rest:
                arguments.own.append(rest.popleft())
            continue
        try:
            previous = _take_flag(arguments, name, [attached] if has_value else [], rest)
        except ValueError as error:
            arguments.problems.append(str(error))
    return arguments


def _take_flag(arguments: Arguments, name: str, values: list[str], rest: deque[str]) -> str:
    first, *others = name.split()
    if others:  # which may be a secret
        raise ValueError(f"{first} and its value must be two words, or be joined by =")
    name, _, keys = name.partition(".")
    try:
        spelling = full_spelling(name)
    except ValueError:
        _plain_words(rest, len(rest))  # they may be its values
        raise
    arguments.add(spelling, keys, values or _values(SPELLINGS[spelling][0].takes, rest))
    return spelling


def _values(takes: Takes, rest: deque[str]) -> list[str]:
    if takes is Takes.NOTHING:
        return []
    values = []
    # A value that must be there may start with a dash, as a key can.
    if takes in (Takes.ONE, Takes.SOME) and rest and rest[0].partition("=")[0] not in SPELLINGS:
        values.append(rest.popleft())
    most = {Takes.ONE: 0, Takes.OPTIONAL: 1}.get(takes, len(rest))
    return values + _plain_words(rest, most)


def _plain_words(rest: deque[str], most: int) -> list[str]:
    words: list[str] = []
    while rest and len(words) < most and not _is_flag(rest[0]):
        words.append(rest.popleft())
    return words


def _take_model(arguments: Arguments, word: str, previous: str) -> None:
    if not word.strip():
        return
    shown = f"the word after the value of {previous}" if _SECRET.search(previous) else word
    if arguments.model is None:
        arguments.model = word
        arguments.shown_model = shown
    else:
        arguments.problems.append(f"the model is given twice: {arguments.shown_model} and {shown}")


def _is_flag(word: str) -> bool:
    return re.match(r"-[-A-Za-z]", word) is not None


def _usual_form(word: str) -> str:
    """vLLM writes its optimisation level as a compiler does: -O3, -O=3 or -O 3."""
    if word == "-O":
        return "--optimization-level"
    if word.startswith("-O."):  # as older releases spelt -cc
        return "-cc" + word.removeprefix("-O")
    return re.sub(r"^-O=?", "--optimization-level=", word)


def _switch(spelling: str, values: list[str]) -> bool:
    try:
        return boolean(values[0]) if values else True
    except ValueError:
        raise ValueError(
            f"{spelling} is a switch, so its value can only be true or false"
        ) from None


def _with_key(config: dict[str, Any], keys: str, text: str) -> dict[str, Any]:
    *outer, last = keys.removesuffix("+").split(".")
    inner = config
    for key in outer:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    if keys.endswith("+"):
        earlier = inner[last] if isinstance(inner.get(last), list) else []
        inner[last] = earlier + text.split(",")
    else:
        inner[last] = _key_value(text)
    return config


def _key_value(text: str) -> Any:
    readers: list[Callable[[str], Any]] = [json.loads, vllm_size]
    for read in readers:
        with suppress(ValueError):
            return read(text)
    # vLLM's examples write True and False, which it leaves to pydantic.
    return {"True": True, "False": False}.get(text, text)
