"""Finds where a JSON value ends while it is still being written. Validation comes afterwards."""

from baton_gateway.scanner import Markers, Scanner, Sink, Steps

# Every tag starts with "<", which JSON has only within strings.
_IN_CONTAINER = Markers('"', "{", "}", "[", "]", "<")
_IN_STRING = Markers('"', "\\")
_AFTER_SCALAR = Markers(",", "}", "]", "<")
# Models do write real line breaks in strings, and what they mean is plain.
_ESCAPE_CONTROLS = {code: f"\\u{code:04x}" for code in range(0x20)}


def read_value(scan: Scanner, sink: Sink) -> Steps[bool]:
    """Pass on the value that comes next. False if it is left open."""
    if (yield from scan.peek()) not in ('"', "{", "["):
        marker = yield from scan.until(_AFTER_SCALAR, sink)
        scan.put_back(marker or "")
        return marker is not None
    depth = 0
    while (marker := (yield from scan.until(_IN_CONTAINER, sink))) not in (None, "<"):
        sink(marker)
        if marker != '"':
            depth += 1 if marker in "{[" else -1
        elif not (yield from _read_rest_of_string(scan, sink)):
            return False
        if depth == 0:
            return True
    scan.put_back(marker or "")
    return False


def read_whole_value(scan: Scanner) -> Steps[str | None]:
    pieces: list[str] = []
    closed = yield from read_value(scan, pieces.append)
    return "".join(pieces) if closed else None


def _read_rest_of_string(scan: Scanner, sink: Sink) -> Steps[bool]:
    while marker := (
        yield from scan.until(_IN_STRING, lambda text: sink(text.translate(_ESCAPE_CONTROLS)))
    ):
        if marker == '"':
            sink(marker)
            return True
        sink(marker + (yield from scan.take()))
    return False
