"""The three classes of a peer's flag, and the notation in which the table lists flags.

    --name        a switch
    --name=       takes one value
    --name=a|b    takes one value, and a refused flag passes with `a` or `b`
    --name?       takes one value or none
    --name+       takes one value or more; with `*`, none will do too

A switch is also spelt `--no-name`, and vLLM's `--enable-name` is also `--disable-name`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, Literal

from baton_cli.peers.translation import Translation

Peer = Literal["SGLang", "vLLM"]
# The value is a bool for a switch, a list of texts for a flag that takes several, and else a text.
Apply = Callable[[Translation, Any], None]

_NOTATION = re.compile(r"(-[\w-]+)([=?+*]?)(.*)")


class Takes(StrEnum):
    NOTHING = ""
    ONE = "="
    OPTIONAL = "?"
    SOME = "+"
    ANY = "*"

    @property
    def is_list(self) -> bool:
        return self in (Takes.SOME, Takes.ANY)


@dataclass(frozen=True, eq=False)
class Rule:
    text: str
    _: KW_ONLY
    sglang: str = ""
    vllm: str = ""

    def flags(self) -> Iterator["Flag"]:
        listed: dict[Peer, str] = {"SGLang": self.sglang, "vLLM": self.vllm}
        for peer, words in listed.items():
            for word in words.split():
                parts = _NOTATION.fullmatch(word)
                assert parts, word
                harmless = tuple(filter(None, parts[3].split("|")))
                yield Flag(parts[1], Takes(parts[2]), self, frozenset([peer]), harmless)


@dataclass(frozen=True, eq=False)
class Same(Rule):
    """Translated, into Baton's flag of the same name. `text` says what a user should know."""


@dataclass(frozen=True, eq=False)
class Translated(Rule):
    """Spellings of one flag. `text` says what it becomes. `apply` refuses with a ValueError."""

    apply: Apply


@dataclass(frozen=True, eq=False)
class Unneeded(Rule):
    """Accepted. `text` says why they have no effect."""


@dataclass(frozen=True, eq=False)
class Refused(Rule):
    """Unless they are off, empty or harmless. `text` says what to do instead."""


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes
    rule: Rule
    peers: frozenset[Peer] = frozenset()
    harmless: tuple[str, ...] = ()


@dataclass(frozen=True)
class Topic:
    title: str
    rules: list[Rule]
