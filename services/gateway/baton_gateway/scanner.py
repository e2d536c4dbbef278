"""Reads text that arrives in pieces as if it were all there.

Each read is a generator that yields when it needs more input. A parser built from them reads like
plain recursive descent, cannot depend on where the pieces were cut, and visits the text once.
"""

import re
from collections.abc import Callable, Generator
from itertools import groupby
from os.path import commonprefix
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Markers:
    """Literal strings to look for. Of those that start at one place, the longest wins."""

    def __init__(self, *markers: str) -> None:
        self.all = sorted(set(markers))
        self.pattern = re.compile(_as_tree(self.all))
        self._initial = re.compile(_as_tree(sorted({each[0] for each in markers})))
        self._longest = max(map(len, markers), default=0)

    def could_grow(self, text: str, start: int) -> bool:
        """Whether `text[start:]` is the beginning of a marker, but not all of it."""
        if len(text) - start >= self._longest:
            return False
        tail = text[start:]
        return any(marker.startswith(tail) and marker != tail for marker in self.all)

    def undecided(self, text: str, start: int = 0) -> int:
        """Where the tail that may yet become a marker begins; `len(text)` if there is none."""
        for initial in self._initial.finditer(text, max(start, len(text) - self._longest)):
            if self.could_grow(text, initial.start()):
                return initial.start()
        return len(text)


def _as_tree(texts: list[str]) -> str:
    """A pattern for any of the sorted `texts`. A flat list of them would be tried one by one."""
    if len(texts) < 2:
        return re.escape(texts[0]) if texts else "(?!)"
    shared = commonprefix(texts)  # noqa: RUF071 (these are no paths)
    groups = groupby((text.removeprefix(shared) for text in texts), key=lambda rest: rest[:1])
    branches = [_as_tree(list(rests)) for _, rests in groups]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"  # an empty branch comes last


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # the input ended at a limit, not where its writer meant to stop
        self.ran_out = False  # since `mark`, a read met the end of the input
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        self._marked: list[str] = []  # what lies between the mark and `_text`

    def feed(self, text: str) -> None:
        if self._mark is not None:
            self._marked.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text = self._text[self._at :] + text
        self._at = 0

    def until(self, markers: Markers, sink: Sink) -> Steps[str | None]:
        """Pass on the text before the first marker, and consume that. None is the input's end."""
        while True:
            text = self._text
            found = markers.pattern.search(text, self._at)
            decided = len(text) if self.ended else markers.undecided(text, self._at)
            if found and found.start() < decided:
                self._pass(found.start(), sink)
                self._at = found.end()
                return found[0]
            self._pass(decided, sink)
            if self.ended:
                self.ran_out = True
                return None
            yield

    def read(self, markers: Markers) -> Steps[tuple[str, str | None]]:
        """The text before the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def accept(self, markers: Markers) -> Steps[str | None]:
        """Consume a marker if one comes next."""
        while (partial := markers.could_grow(self._text, self._at)) and not self.ended:
            yield
        self.ran_out |= partial
        if found := markers.pattern.match(self._text, self._at):
            self._at = found.end()
            return found[0]
        return None

    def accept_after_space(self, markers: Markers) -> Steps[str | None]:
        yield from self.skip_space()
        return (yield from self.accept(markers))

    def skip_space(self) -> Steps[None]:
        while (yield from self.peek()).isspace():
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]

    def peek(self) -> Steps[str]:
        """The next character, or "" at the end of the input."""
        while self._at == len(self._text):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self._text[self._at]

    def take(self) -> Steps[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def put_back(self, text: str) -> None:
        """Undo the reading of `text`, which was consumed with no wait since."""
        self._at -= len(text)

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def mark(self) -> None:
        """Start to keep what is consumed."""
        self._mark = self._at
        self._marked = []
        self.ran_out = False

    def release(self) -> str:
        """Stop keeping it, and return all that was consumed since `mark`."""
        consumed = "".join(self._marked) + self._text[self._mark : self._at]
        self._mark = None
        self._marked = []
        return consumed

    def replay(self, text: str) -> None:
        """Have `text` read again, before the rest."""
        self._text = text + self.unread
        self._at = 0

    def _pass(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end
