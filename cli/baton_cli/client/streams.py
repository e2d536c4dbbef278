"""Standard streams that work in any locale."""

import codecs
import io
import sys

_ERRORS = "baton"
_IN_ASCII = {"±": "+/-", "→": "->", "≤": "<=", "≥": ">=", "×": "x", "−": "-", "…": "..."}


def tolerate_any_locale() -> None:
    """What the locale cannot print is spelled in ASCII, and ends no command."""
    codecs.register_error(_ERRORS, _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERRORS)
    if isinstance(sys.stdin, io.TextIOWrapper) and _is_ascii(sys.stdin.encoding):
        sys.stdin.reconfigure(encoding="utf-8")  # which reads ASCII alike, and keeps the rest


def _is_ascii(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "ascii"


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(each) or ascii(each)[1:-1] for each in characters), error.end
