"""The one place where the bytes of a user's file become text."""

import io
from pathlib import Path

from charset_normalizer import from_bytes

from baton_core.errors import StartupError


def decode_text(content: bytes, origin: object, *, newline: str | None = None) -> str:
    """Text with a byte order mark, or else UTF-8, or else Windows-1252.

    `origin` names the content in errors. `newline` is as in `open`.
    """
    # Sampling one byte and passing any score leaves the choice to what decodes. By its statistics,
    # the library would take some valid UTF-8 for Windows-1252.
    match = from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise StartupError(f"{origin} is not text in an encoding that is known; save it as UTF-8")
    return io.StringIO(str(match), newline=newline).read()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)
