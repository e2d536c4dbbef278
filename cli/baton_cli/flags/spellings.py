"""Finds the flag that a word names: Baton's own or a peer's, negated or abbreviated."""

from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from baton_cli.peers.rules import Flag, Same, Takes
from baton_cli.peers.table import TOPICS
from baton_core.settings import Settings, flag

_TAKES: dict[object, Takes] = {bool: Takes.NOTHING, bool | None: Takes.OPTIONAL}
_INVERSES = {"--enable-": "--disable-", "--disable-": "--enable-"}


def _own_flags() -> dict[str, str]:
    names: dict[str, str] = {}
    for name, field in Settings.model_fields.items():
        extra: Any = field.json_schema_extra
        names |= dict.fromkeys([flag(name), *extra["aliases"]], name)
    return names


def _peer_flags() -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for listed in (each for topic in TOPICS for rule in topic.rules for each in rule.flags()):
        other = flags.get(listed.name, listed)
        assert other.rule is listed.rule, f"{listed.name} is in the table twice"
        flags[listed.name] = replace(listed, peers=listed.peers | other.peers)
    return flags


OWN_FLAGS = _own_flags()  # the setting that each of Baton's flags and aliases gives
PEER_FLAGS = _peer_flags()


def _spellings() -> dict[str, tuple[Flag, bool]]:
    """Each flag, and whether the spelling turns it on."""
    flags = {}
    for spelling, name in OWN_FLAGS.items():
        takes = _TAKES.get(Settings.model_fields[name].annotation, Takes.ONE)
        flags[spelling] = PEER_FLAGS.get(flag(name), Flag(flag(name), takes, Same("")))
    flags |= PEER_FLAGS
    negations = {
        negation: (each, False) for each in flags.values() for negation in _negations(each)
    }
    return negations | {spelling: (each, True) for spelling, each in flags.items()}


def _negations(switch: Flag) -> list[str]:
    if switch.takes is not Takes.NOTHING or not switch.name.startswith("--"):
        return []
    inverses = [
        inverse + switch.name.removeprefix(prefix)
        for prefix, inverse in _INVERSES.items()
        if "vLLM" in switch.peers and switch.name.startswith(prefix)
    ]
    return [f"--no-{switch.name[2:]}", *inverses]


SPELLINGS = _spellings()


def full_spelling(written: str) -> str:
    """A key of SPELLINGS. Raises a ValueError that says what may have been meant."""
    name = written.replace("_", "-")
    if name in SPELLINGS:
        return name
    longer = sorted(each for each in SPELLINGS if each.startswith(name)) if name[:2] == "--" else []
    if meant := _abbreviated(longer):
        return meant
    if len(longer) > 1:
        more = ", and more" if longer[4:] else ""
        raise ValueError(f"{written} could be {' or '.join(longer[:4])}{more}; write it in full")
    close = longer or get_close_matches(name, SPELLINGS, n=1, cutoff=0.75)
    hint = f"; did you mean {close[0]}?" if close else ""
    raise ValueError(f"{written} is not a flag of Baton, SGLang or vLLM{hint}")


def _abbreviated(longer: list[str]) -> str | None:
    """argparse takes any prefix that only one flag has. A later release may add its variants."""
    # Only vLLM pairs --enable- with --disable-.
    plain = [each for each in longer if each in PEER_FLAGS or each.startswith("--no-")]
    of_sglang = [each for each in plain if "SGLang" in SPELLINGS[each][0].peers]
    of_vllm = [each for each in longer if "vLLM" in SPELLINGS[each][0].peers]
    candidates = list(filter(None, [of_sglang, of_vllm]))
    for first, *others in candidates:
        is_clear = all(each.startswith(first) for each in others)
        if is_clear and all(first in each for each in candidates):  # or it may mean two things
            return first
    return None
