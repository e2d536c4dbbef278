"""Translates GBNF, the EBNF that SGLang and vLLM take, into Lark.

llguidance's lexer is fast, but takes the longest match and never backs up. So all that does not
recurse becomes a terminal, within which matching is exact. For most grammars that is everything.
"""

import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from baton_gateway.grammars import patterns
from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.lark import regex

_MOST_NESTING = 64
_TOKEN = re.compile(
    r"""
    (?P<blank> \s+ | \#[^\n]* )
    | (?P<head> [\w-]++ ) \s*+ ::=
    | (?P<name> [\w-]+ )
    | (?P<text> "(?:\\.|[^"\\\n])*+" | '(?:\\.|[^'\\\n])*+' )
    | (?P<characters> \[ (?:\\.|[^\]\\\n])*+ \] | \. )
    | (?P<count> [*+?] | \{ \s*+ \d{1,9} \s*+ (?: , \s*+ \d{0,9} \s*+ )? \} )
    | (?P<mark> [()|] )
    | (?P<stray> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)
_IN_TEXT = re.compile(r"\\(?:x\w{2}|u\w{4}|U\w{8}|[0afnrtv\W])|\\.|.")


class EbnfError(ValueError):
    pass


@dataclass(slots=True)
class _Expression:
    """A literal, a rule's name, or else a group of alternatives; and how often it repeats."""

    literal: str = ""
    name: str = ""
    alternatives: list[list["_Expression"]] = field(default_factory=list)
    count: str = ""
    uses: set[str] = field(default_factory=set)


def to_lark(source: str, budget: Budget) -> str:
    """A grammar that is not GBNF is taken to be Lark already, as in vLLM."""
    if not _GBNF_RULE.search(source):
        return source
    rules = _read_rules(source, budget)
    if "root" not in rules:
        raise EbnfError("it has no rule named root")
    if undefined := {name for rule in rules.values() for name in rule.uses if name not in rules}:
        raise EbnfError(f"it uses the rule {min(undefined)}, which it does not define")
    return _Writer(rules).grammar()


def _read_rules(source: str, budget: Budget) -> dict[str, _Expression]:
    tokens: deque[re.Match[str]] = deque()
    for token in _TOKEN.finditer(source):
        budget.spend(0.5)
        if token.lastgroup == "stray":
            raise _unexpected(token)
        if token.lastgroup != "blank":
            tokens.append(token)
    rules = {}
    while tokens:
        head = tokens.popleft()
        if head.lastgroup != "head":
            raise _unexpected(head)
        if head["head"] in rules:
            raise EbnfError(f"it defines the rule {head['head']} twice")
        rules[head["head"]] = _read_group(tokens, depth=0)
    return rules


def _read_group(tokens: deque[re.Match[str]], depth: int) -> _Expression:
    if depth > _MOST_NESTING:
        raise EbnfError(f"its groups nest deeper than the limit of {_MOST_NESTING}")
    group = _Expression(alternatives=[[]])
    while tokens and tokens[0].lastgroup != "head" and tokens[0][0] != ")":
        token = tokens.popleft()
        sequence = group.alternatives[-1]
        if token[0] == "|":
            group.alternatives.append([])
        elif token.lastgroup != "count":
            sequence.append(_read_item(token, tokens, depth))
            group.uses |= sequence[-1].uses
        elif sequence and not sequence[-1].count:
            sequence[-1].count = "".join(token[0].split())
        else:
            raise _unexpected(token)
    return group


def _read_item(token: re.Match[str], tokens: deque[re.Match[str]], depth: int) -> _Expression:
    match token.lastgroup, token[0]:
        case "name", name:
            return _Expression(name=name, uses={name})
        case "text", ('""' | "''"):
            return _Expression(literal='""')
        case "text", quoted:
            spelt = _IN_TEXT.findall(quoted[1:-1])
            pattern = "".join(each if each[1:] else patterns.literal(each) for each in spelt)
            return _Expression(literal=regex(patterns.whole(pattern)))
        case "characters", characters:
            return _Expression(literal=regex(patterns.whole(f"(?s){characters}")))
    group = _read_group(tokens, depth + 1)
    if not tokens or tokens.popleft()[0] != ")":
        raise _unexpected(token)
    return group


def _unexpected(token: re.Match[str]) -> EbnfError:
    line = token.string.count("\n", 0, token.start()) + 1
    return EbnfError(f"line {line} has an unexpected or unclosed {token[0][:40]!r}")


class _Writer:
    def __init__(self, rules: dict[str, _Expression]) -> None:
        self._rules = rules
        self._regular = _without_recursion(rules)
        self._names = {
            name: f"T_{index}" if name in self._regular else f"r_{index}"
            for index, name in enumerate(rules)
        }
        self._lines = [f"start: {self._names['root']}"]

    def grammar(self) -> str:
        for name, rule in self._rules.items():
            body = self._write(rule, in_terminal=name in self._regular)
            self._lines.append(f"{self._names[name]}: {body}")
        return "\n".join(self._lines)

    def _write(self, item: _Expression, *, in_terminal: bool) -> str:
        repeats = item.count not in ("", "?")
        if repeats and not in_terminal and item.uses <= self._regular:
            name = f"REPEATED_{len(self._lines)}"
            self._lines.append(f"{name}: {self._write(item, in_terminal=True)}")
            return name
        sequences = (
            " ".join(self._write(each, in_terminal=in_terminal) for each in sequence) or '""'
            for sequence in item.alternatives
        )
        atom = item.literal or self._names.get(item.name) or f"({' | '.join(sequences)})"
        return atom + item.count


def _without_recursion(rules: dict[str, _Expression]) -> set[str]:
    """The rules from which no recursive rule can be reached."""
    order = TopologicalSorter({name: rule.uses for name, rule in rules.items()})
    with suppress(CycleError):  # it still gives every rule that no cycle blocks
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found
