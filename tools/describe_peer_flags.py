"""The table of SGLang's and vLLM's flags, as the manual shows it. `make settings` writes it."""

import re
from typing import get_args

from baton_cli.peers.rules import Flag, Peer, Refused, Rule, Unneeded
from baton_cli.peers.table import TOPICS

_CLASSES = ("Translated", "Not needed", "Refused")
# Flags, routes, and names with an underscore or a star, which Markdown would take for emphasis.
_CODE = re.compile(r"(?<![\w/])(--[\w-]+|/[a-z](?:[\w/.]*\w)?|\w+_[\w*]+)")


def peer_tables() -> str:
    lines = []
    for topic in TOPICS:
        lines += ["", f"## {topic.title}", ""]
        lines += ["| SGLang | vLLM | Class | In Baton |", "|---|---|---|---|"]
        lines += map(_row, sorted(topic.rules, key=lambda rule: _CLASSES.index(_class_of(rule))))
    return "\n".join(lines) + "\n"


def _class_of(rule: Rule) -> str:
    if isinstance(rule, Refused):
        return "Refused"
    return "Not needed" if isinstance(rule, Unneeded) else "Translated"


def _row(rule: Rule) -> str:
    flags = [
        ", ".join(_flag(each) for each in rule.flags() if peer in each.peers)
        for peer in get_args(Peer)
    ]
    text = _CODE.sub(r"`\1`", rule.text)
    if isinstance(rule, Unneeded | Refused):  # whose texts are clauses in a message
        text = f"{text[0].upper()}{text[1:]}."
    return f"| {' | '.join([*flags, _class_of(rule), text])} |"


def _flag(flag: Flag) -> str:
    harmless = ", ".join(f"`{value}`" for value in flag.harmless)
    return f"`{flag.name}` ({harmless})" if harmless else f"`{flag.name}`"
