"""Splits a model's output, as it arrives, into reasoning, answer and calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from baton_gateway.calls.base import CallCollector, CallFormat
from baton_gateway.events import Event, Piece
from baton_gateway.reasoning import ReasoningFormat
from baton_gateway.request import Tool
from baton_gateway.scanner import Markers, Scanner, Steps

_BACKTICKS_AND_LINES = re.compile(r"`+|\n|[^`\n]+")
_markers = cache(Markers)  # only the formats' own strings come here


@dataclass(frozen=True, slots=True)
class Syntax:
    """What one reply may hold besides text."""

    call_format: CallFormat | None = None
    tools: Sequence[Tool] = ()
    reasoning: ReasoningFormat | None = None
    starts_thinking: bool = False  # the prompt ends inside an open think block
    starts_calling: bool = False  # the prompt ends with the opening of a block of calls
    constrained: bool = False  # a grammar rules out malformed calls, so what looks like one is text


class Parser:
    def __init__(self, syntax: Syntax) -> None:
        self.is_reasoning = syntax.starts_thinking
        self.is_answering = False  # the reasoning is over, or there will be none
        self.recoveries = 0  # calls that were found although the model broke their format
        self._has_undecided_calls = False  # within the reasoning, where they may be a draft
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in syntax.tools}
        self._openers: tuple[str, ...] = ()
        self._malformed_openers: tuple[str, ...] = ()
        if syntax.call_format and syntax.tools:
            self._malformed_openers = (
                () if syntax.constrained else syntax.call_format.malformed_openers
            )
            self._openers = syntax.call_format.openers + self._malformed_openers
        self._scan = Scanner()
        if syntax.call_format and syntax.starts_calling:
            self._scan.feed(syntax.call_format.opening)
        self._events: list[Event] = []
        self._position = _MarkdownPosition()
        self._blank: list[str] = []  # held back, since it belongs to a call if one follows
        self._has_answered = False
        self._steps = self._read_reply()

    @property
    def is_within_markup(self) -> bool:
        """Whether the reasoning so far ends in a part of a tag, or in calls that may yet count."""
        return self._has_undecided_calls or bool(self._scan.unread)

    def feed(self, text: str) -> list[Event]:
        self._scan.feed(text)
        return self._resume()

    def finish(self, *, truncated: bool) -> list[Event]:
        self._scan.ended = True
        self._scan.truncated = truncated
        return self._resume()

    def _resume(self) -> list[Event]:
        next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def _read_reply(self) -> Steps[None]:
        if reasoning := self._syntax.reasoning:
            # Some models open the block themselves, and some repeat the prompt's last tag.
            self._scan.mark()
            tag = yield from self._scan.accept_after_space(_markers(reasoning.start, reasoning.end))
            consumed = self._scan.release()
            if tag:
                self.is_reasoning = tag == reasoning.start
            else:
                self._scan.replay(consumed)
            if tag or self.is_reasoning:
                yield from self._read_reasoning(reasoning.end)
        self.is_answering = True
        yield from self._read_answer()

    def _read_reasoning(self, end_tag: str) -> Steps[None]:
        ends = _markers(end_tag, *(() if self._syntax.constrained else self._openers))
        while self.is_reasoning:
            marker = yield from self._scan.until(ends, self._emit_reasoning)
            if marker is None or marker == end_tag:
                self.is_reasoning = False
            else:
                self._has_undecided_calls = True
                yield from self._read_calls_in_reasoning(marker, end_tag)
                self._has_undecided_calls = False
        self._position = _MarkdownPosition()
        while (yield from self._scan.peek()) == "\n":
            yield from self._scan.take()

    def _read_calls_in_reasoning(self, opener: str, end_tag: str) -> Steps[None]:
        """A whole call ends the reasoning, unless the model thinks on after it: that is a draft."""
        calls, _, rest = yield from self._read_block(opener, events=[])
        if not calls.count:
            self._emit_reasoning("" if self._is_cut_off(calls) else rest)
            return
        block = "".join(calls.consumed) + rest
        pieces: list[str] = []

        def keep(text: str) -> None:
            pieces.append(text)
            self._has_undecided_calls &= text.isspace()

        marker = yield from self._scan.until(_markers(end_tag), keep)
        after = "".join(pieces)
        if after.strip() and (marker or self._scan.truncated):
            self._emit_reasoning(block + after)
        else:
            self._scan.replay(block + after)
            self.recoveries += 1
        self.is_reasoning = False

    def _read_answer(self) -> Steps[None]:
        openers = _markers(*self._openers)
        shows_markup = False
        while opener := (yield from self._scan.until(openers, self._emit_answer)):
            calls, is_whole, rest = yield from self._read_block(opener, self._events)
            if self._is_cut_off(calls):
                return
            if calls.count:
                is_malformed = opener in self._malformed_openers or not is_whole
                if is_malformed or calls.was_repaired:
                    self.recoveries += 1
                # Text on both sides of the calls is set apart as two paragraphs.
                self._blank = ["\n\n"] if self._has_answered else []
                self._position = _MarkdownPosition()
            if not is_whole:
                shows_markup = True
                self._emit_answer(rest.lstrip() if calls.count else rest)
                continue
            if not calls.count:  # markup that held nothing, or that closes what was shown as text
                self._emit_answer(rest if shows_markup else rest[len(rest.rstrip()) :])
                continue
            yield from self._scan.skip_space()
            if not (yield from self._scan.peek()):
                return
        if self._blank:
            self._events.append(Piece("text", "".join(self._blank)))

    def _read_block(
        self, opener: str, events: list[Event]
    ) -> Steps[tuple[CallCollector, bool, str]]:
        """The calls, whether the block ended well, and the output that no call accounts for."""
        assert self._syntax.call_format is not None
        calls = CallCollector(self._tools, self._scan, events, repair=not self._syntax.constrained)
        if not self._syntax.constrained:
            calls.quoted = self._position.in_code
            calls.starts_line = self._position.starts_line
        self._scan.put_back(opener)
        self._scan.mark()
        is_whole = yield from self._syntax.call_format.read(self._scan, calls)
        return calls, is_whole, self._scan.release()

    def _is_cut_off(self, calls: CallCollector) -> bool:
        return self._scan.truncated and self._scan.ran_out and not calls.quoted

    def _emit_reasoning(self, text: str) -> None:
        if self._openers:
            text = self._advance(text)
        if text:
            self._events.append(Piece("reasoning", text))

    def _emit_answer(self, text: str) -> None:
        if not self._openers:
            self._events.append(Piece("text", text))
            return
        text = self._advance(text)
        if words := text.rstrip():
            self._events.append(Piece("text", "".join(self._blank) + words))
            self._blank.clear()
            self._has_answered = True
        if len(words) < len(text):
            self._blank.append(text[len(words) :])

    def _advance(self, text: str) -> str:
        """Move past `text`, and return it without the start of an opener that a limit cut."""
        end = _markers(*self._openers).undecided(text) if self._scan.truncated else len(text)
        self._position.advance(text[:end])
        is_partial_opener = self._position.starts_line or text.startswith(("<｜", "<|"), end)
        return text[:end] if is_partial_opener else text


class _MarkdownPosition:
    """Where the text so far leaves off: at the start of a line, or in Markdown code."""

    def __init__(self) -> None:
        self.starts_line = True  # but for indentation
        self._column = 0
        self._opening = 0  # how many backticks opened the code that is still open
        self._run = 0  # how many came last; more may follow

    @property
    def in_code(self) -> bool:
        return self._opening_after_run() > 0 or (self.starts_line and self._column >= 4)

    def advance(self, text: str) -> None:
        for part in _BACKTICKS_AND_LINES.findall(text):
            if part[0] == "`":
                self._run += len(part)
            else:
                self._opening = self._opening_after_run()
                self._run = 0
            if part == "\n" and self._opening < 3:
                self._opening = 0  # only a fence spans lines
            self._column = 0 if part == "\n" else self._column + len(part)
            self.starts_line = part == "\n" or (self.starts_line and part.isspace())

    def _opening_after_run(self) -> int:
        if not self._opening:
            return self._run
        return 0 if self._run >= self._opening else self._opening
