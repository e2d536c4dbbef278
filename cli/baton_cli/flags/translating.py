"""Applies to each flag of a command line its rule in the table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from baton_cli.flags.arguments import Given
from baton_cli.flags.spellings import OWN_FLAGS
from baton_cli.peers.layout import resolve_layout
from baton_cli.peers.rules import Peer, Refused, Translated
from baton_cli.peers.table.speculation import resolve_draft_tokens
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import is_empty
from baton_core.errors import StartupError


def translate(line: Translation, flags: list[Given]) -> dict[str, str]:
    """Returns the problem of each flag that has one."""
    problems: dict[str, str] = {}
    for given in _last_of_each(flags):
        line.flag = given.spelling
        with collecting(problems, line, given.where, _shown_value(given)):
            _apply(line, given)
    with collecting(problems, line):
        resolve_layout(line, _peer(flags))
    resolve_draft_tokens(line)
    return problems


@contextmanager
def collecting(
    problems: dict[str, str], line: Translation, where: str = "", value: str = ""
) -> Iterator[None]:
    """Records a refusal of the flag that `line` is at, so that the others are still read."""
    try:
        yield
    except ValidationError as error:
        problems[line.flag] = f"{where}{line.flag}{value}: {error.errors()[0]['msg']}"
    except (ValueError, StartupError) as error:
        problems[line.flag] = f"{where}{line.flag}{value}: {error}"


def _last_of_each(flags: list[Given]) -> list[Given]:
    last: dict[object, Given] = {}
    for given in flags:
        key = given.flag.rule if isinstance(given.flag.rule, Translated) else given.flag.name
        last.pop(key, None)
        last[key] = given
    return list(last.values())


def _apply(line: Translation, given: Given) -> None:
    rule = given.flag.rule
    setting = OWN_FLAGS.get(given.flag.name)
    if isinstance(rule, Translated):
        is_unset = given.value == "None" and not setting  # as vLLM spells it
        if not is_unset:
            rule.apply(line, given.value)
    elif setting:  # the settings have their own notices
        line.set(setting, given.value)
    elif not isinstance(rule, Refused):
        line.note(f"has no effect: {rule.text}")
    elif _is_harmless(given):
        line.note("has no effect: with that value, it asks for nothing that Baton does not do")
    else:
        raise ValueError(rule.text)


def _is_harmless(given: Given) -> bool:
    if given.value is False or is_empty(given.value):
        return True
    return _comparable(str(given.value)) in map(_comparable, given.flag.harmless)


def _comparable(text: str) -> str | float:
    with suppress(ValueError):
        return float(text)
    return "".join(text.lower().split())


def _shown_value(given: Given) -> str:
    """Only a choice or a number. The values of other flags may hold secrets."""
    is_checked = isinstance(given.flag.rule, Translated) or given.flag.harmless
    is_word = isinstance(given.value, str) and not set(given.value) & set("{[ \n")
    return f" {given.value}" if is_checked and is_word else ""


def _peer(flags: list[Given]) -> Peer:
    """Whose line it is. Without a sign, vLLM's, since SGLang's users write --dp and --tp."""
    telling = [
        given.flag.peers
        for given in flags
        if given.flag.name not in OWN_FLAGS or given.flag.name in ("--model-path", "--tp-size")
    ]
    return "SGLang" if {"SGLang"} in telling and {"vLLM"} not in telling else "vLLM"
