"""Warns of `BATON_*` variables that nothing reads."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from baton_cli.flags.spellings import OWN_FLAGS, PEER_FLAGS
from baton_core.settings import Settings, flag

_PREFIX = "BATON_"
# What clients and kernels read, and what Baton's processes tell their children.
_OTHERS = ("URL", "AGAINST_API_KEY", "CPU_ISA", "LAST_WORDS_FD", "WEIGHT_FILES", "WORKERS_ON_GPU")
# Kubernetes sets these for every Service whose name starts with "baton".
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)")
_SERVICE_ADDRESSES = ("tcp://", "udp://", "sctp://")


def variable_warnings(environment: Mapping[str, str]) -> list[str]:
    """Names only, since a value may be a secret."""
    known = [*map(str.upper, Settings.model_fields), *_OTHERS]
    warnings = []
    for variable, value in sorted(environment.items()):
        name = variable.upper().removeprefix(_PREFIX)  # the settings take any case
        is_ours = variable.upper().startswith(_PREFIX) and not name.startswith("TEST_")
        if is_ours and name not in known and not _is_service_link(name, value):
            warnings.append(f"{variable} is not a setting, and has no effect{_hint(name, known)}")
    return warnings


def _is_service_link(name: str, value: str) -> bool:
    is_address = name.endswith("_PORT") and value.startswith(_SERVICE_ADDRESSES)
    return is_address or _SERVICE_LINK.fullmatch(name) is not None


def _hint(name: str, known: list[str]) -> str:
    as_flag = flag(name.lower())
    if as_flag in OWN_FLAGS:
        return f"; did you mean {_PREFIX}{OWN_FLAGS[as_flag].upper()}?"
    if as_flag in PEER_FLAGS:
        return f"; {as_flag} can be given only as a flag"
    close = get_close_matches(name, known, n=1)
    return f"; did you mean {_PREFIX}{close[0]}?" if close else ""
