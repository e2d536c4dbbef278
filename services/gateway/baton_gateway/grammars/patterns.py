"""Rewrites regular expressions, as JavaScript and Python spell them, for llguidance.

llguidance takes Rust's syntax, and matches whole texts. Every result here is such a pattern, with
no anchors. What has no equivalent is found now, while it can still be blamed on its property.
"""

import re
from collections import deque
from dataclasses import dataclass

ANYTHING = "(?s:.*)"

_MOST_NESTING = 64
_MOST_REPEATS = 100_000
_ESCAPE = r"\\(?:[pPux]\{[^{}]*\}|[pP]\w|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)"
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ANY_CHARACTER = r"\[\^\](?=[*+?{)$]|\Z)"  # in JavaScript; to Python, "]" would be a member
_CLASS = rf"\[\^?+\]?+(?:\\.?|{_POSIX_CLASS}|[^\]\\])*+(?:\]|\Z)"
_OPENER = r"\((?:\?(?:P?<\w+>|<?[=!]|[isu]*:|.?))?"
_QUANTIFIER = r"(?:[*+?]|\{(?P<least>\d{1,20})?(?P<comma>,)?(?P<most>\d{1,20})?(?<=\d|,)\})\??"
_TOKEN = re.compile(f"{_ESCAPE}|{_ANY_CHARACTER}|{_CLASS}|{_OPENER}|{_QUANTIFIER}|.", re.S | re.A)
_REPETITION = re.compile(_QUANTIFIER)
_IN_CLASS = re.compile(f"{_ESCAPE}|{_POSIX_CLASS}|.", re.S)
_FLAGS = re.compile(r"\(\?[isu]+\)")
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}
_CONTROLS = {"0": "\0", "a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
# The negative lookaheads of zod's emails and pydantic's decimals, and patterns that mean the same.
_NEGATIONS = {
    r"(?!\.)": r"^(?:[^.]|$)",
    r"(?!.*\.\.)": r"^(?:[^.\n]|\.[^.\n])*\.?(?:\n|$)",
    r"(?!^[-+.]*$)": r"[^-+.]",
}


class PatternError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class _Group:
    branches: list[list["str | _Group"]]  # a part without anchors is already text


def whole(pattern: str) -> str:
    """For a pattern that must match a whole text."""
    return _rewrite(pattern, "")


def anywhere(pattern: str) -> str:
    """For a pattern that may match any part of a text, as in JSON Schema."""
    return _rewrite(pattern, ANYTHING)


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns that together say what this one does, with its opening lookaheads set apart."""
    tokens = _tokens(pattern)
    if not tokens or tokens.popleft() != "^":
        return [pattern]
    conditions = []
    while tokens and tokens[0] in ("(?=", "(?!"):
        opener = tokens.popleft()
        body = _take_until(tokens, ")")
        if opener == "(?=":
            conditions.append(f"^(?:{body})")
        elif negation := _NEGATIONS.get(f"(?!{body})"):
            conditions.append(negation)
        else:
            return [pattern]
    rest = _take_until(tokens, "|")
    # With a second branch, the lookaheads would bind only the first.
    return [*conditions, f"^{rest}"] if pattern.endswith(rest) and not tokens else [pattern]


def literal(text: str) -> str:
    return "".join(map(_character, text))


def _tokens(pattern: str) -> deque[str]:
    return deque(token[0] for token in _TOKEN.finditer(pattern))


def _take_until(tokens: deque[str], end: str) -> str:
    taken = []
    depth = 0
    while tokens:
        token = tokens.popleft()
        if token == end and depth == 0:
            break
        taken.append(token)
        if token.startswith("("):
            depth += 1
        elif token == ")":
            depth -= 1
    return "".join(taken)


def _rewrite(pattern: str, padding: str) -> str:
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    tokens = _tokens(pattern.removeprefix(flags))
    group = _read_group(tokens, depth=0)
    if tokens:
        raise PatternError("it closes a group that is not open")
    return f"(?:{flags}{_write(group, padding, padding)})"


def _read_group(tokens: deque[str], depth: int) -> _Group:
    if depth > _MOST_NESTING:
        raise PatternError(f"its groups nest deeper than the limit of {_MOST_NESTING}")
    branches: list[list[str | _Group]] = [[]]
    while tokens and tokens[0] != ")":
        if (token := tokens.popleft()) == "|":
            branches.append([])
            continue
        part = _read_inner_group(token, tokens, depth) if token[0] == "(" else _atom(token)
        if tokens and (quantifier := _quantifier(tokens[0])):
            tokens.popleft()
            part = _write(_Group([[part]]), None, None) + quantifier
        branches[-1].append(part)
    return _Group(branches)


def _read_inner_group(opener: str, tokens: deque[str], depth: int) -> str | _Group:
    if opener.endswith(("=", "!")):
        raise PatternError(f"it has a lookahead or lookbehind, {opener}...)")
    if not opener.endswith(("(", ":")) and "<" not in opener[2:-1]:
        raise PatternError(f"it has a group of an unsupported kind, {opener}...)")
    group = _read_group(tokens, depth + 1)
    if not tokens:
        raise PatternError("it leaves a group open")
    tokens.popleft()
    has_flags = opener.endswith(":") and opener != "(?:"
    parts = (part for branch in group.branches for part in branch)
    if not has_flags and any(isinstance(part, _Group) or part in ("^", "$") for part in parts):
        return group
    return f"{opener if has_flags else '(?:'}{_write(group, None, None)})"


def _write(group: _Group, before: str | None, after: str | None) -> str:
    """`before` and `after` match what may lie beyond each end. None is within the pattern."""
    return "|".join(_write_branch(deque(branch), before, after) for branch in group.branches)


def _write_branch(parts: deque[str | _Group], before: str | None, after: str | None) -> str:
    while before is not None and parts and parts[0] == "^":
        parts.popleft()
        before = ""
    while after is not None and parts and parts[-1] == "$":
        parts.pop()
        after = ""
    written = []
    for index, part in enumerate(parts or [""]):
        left = before if index == 0 else None
        right = after if index >= len(parts) - 1 else None
        if isinstance(part, _Group):
            written.append(f"(?:{_write(part, left, right)})")
        elif part in ("^", "$"):
            raise PatternError(f"it has the anchor {part} in its middle")
        else:
            written += [left or "", part, right or ""]
    return "".join(written)


def _quantifier(token: str) -> str | None:
    if (found := _REPETITION.fullmatch(token)) is None:
        return None
    if token[0] != "{":
        return token[0]  # laziness does not change what matches
    least = int(found["least"] or 0)
    most = int(found["most"] or least)
    if not least <= most <= _MOST_REPEATS:
        raise PatternError(f"the count {token} is reversed or above the limit of {_MOST_REPEATS}")
    return f"{{{least},}}" if found["comma"] and not found["most"] else f"{{{least},{most}}}"


def _atom(token: str) -> str:
    if _quantifier(token):
        raise PatternError(f"its {token} has nothing to repeat")
    if token in _ANCHORS:
        return _ANCHORS[token]
    if token == "[^]":
        return "(?s:.)"
    if token[0] == "[":
        return _character_class(token)
    return token if token == "." else _member(token)


def _character_class(token: str) -> str:
    opener = "[^" if token.startswith("[^") else "["
    members = deque(_IN_CLASS.findall(token, len(opener)))
    if len(members) < 2 or members.pop() != "]":
        raise PatternError("it leaves a character class open")
    written = []
    while members:
        member = members.popleft()
        is_range = len(members) > 1 and members[0] == "-"
        low = _value(member) if is_range else None
        high = _value(members[1]) if low else None
        if low and high:
            if low > high:
                raise PatternError(f"the range {member}-{members[1]} is reversed")
            written.append(f"{_character(low)}-{_character(high)}")
            members.popleft()
            members.popleft()
        else:
            written.append(_member(member))
    return f"{opener}{''.join(written)}]"


def _member(token: str) -> str:
    """One character, or one of a named set."""
    return _character(value) if (value := _value(token)) else token


def _value(token: str) -> str | None:
    """The character that a token stands for. None if it names a set."""
    if token == "\\":
        raise PatternError("it ends with a backslash")
    if len(token) == 1:
        return token
    if token[0] == "[" or token[1] in "dDsSwW" or (token[1] in "pP" and token[2:]):
        return None
    if token[1] in "uUx" and re.fullmatch("[0-9a-fA-F]+", digits := token[2:].strip("{}")):
        code = int(digits, 16)
        if code < 0xD800 or 0xE000 <= code <= 0x10FFFF:
            return chr(code)
    elif token[1] in _CONTROLS or not (token[1].isascii() and token[1].isalnum()):
        return _CONTROLS.get(token[1], token[1])
    raise PatternError(f"it has the unsupported escape {token}")


def _character(value: str) -> str:
    return value if value.isalnum() else f"\\x{{{ord(value):x}}}"
