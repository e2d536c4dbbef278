"""Reads a block of DSML, of either generation, with the slips that the models make."""

import re

from baton_gateway.calls.base import CallCollector
from baton_gateway.calls.dsml_tags import (
    ANY_CLOSER,
    ANY_OPENER,
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    CLOSE_V4_BLOCK,
    CLOSE_V32_BLOCK,
    MARK,
    OPEN_INVOKE,
    OPEN_PARAMETER,
    OPEN_V4_BLOCK,
    OPEN_V32_BLOCK,
    bare,
)
from baton_gateway.calls.json_reader import read_value
from baton_gateway.calls.raw_values import RawArguments
from baton_gateway.grammars import schemas
from baton_gateway.grammars.value_types import property_types
from baton_gateway.scanner import Markers, Scanner, Sink, Steps


def _marked_or_bare(*tags: str) -> list[str]:
    return [*tags, *map(bare, tags)]


_BLOCK_CLOSERS = (CLOSE_V32_BLOCK, CLOSE_V4_BLOCK)
_STRUCTURE = (OPEN_PARAMETER, CLOSE_INVOKE, OPEN_INVOKE, *_BLOCK_CLOSERS)
_INVOKES = _marked_or_bare(OPEN_INVOKE)

_OPEN_BLOCK = Markers(*_marked_or_bare(OPEN_V32_BLOCK, OPEN_V4_BLOCK), *_INVOKES, ANY_OPENER)
_IN_BLOCK = Markers(*_marked_or_bare(*_BLOCK_CLOSERS), *_INVOKES, ANY_CLOSER)
_IN_INVOKE = Markers(*_marked_or_bare(*_STRUCTURE), ANY_CLOSER)
_ANY_CLOSER = Markers(ANY_CLOSER)
# A value cannot hold a marked tag, so one ends it even if the closer is missing, bare or misspelt.
_GAPS = ("", "\n", "</parameter>", "</parameter>\n", "</parameter>\n</invoke>\n")
_NEXT_TAG = {gap + tag: tag for gap in _GAPS for tag in _STRUCTURE} | {ANY_CLOSER: ANY_CLOSER}
# Bare closers are text within a marked value, unless the output ends with them.
_BARE_END = "</parameter>\n</invoke>"
_BARE_ENDINGS = (_BARE_END, *(f"{_BARE_END}\n{bare(closer)}" for closer in _BLOCK_CLOSERS))
_AFTER_MARKED_VALUE = Markers(CLOSE_PARAMETER, *_NEXT_TAG, *_BARE_ENDINGS)
_AFTER_BARE_VALUE = Markers(CLOSE_PARAMETER, bare(CLOSE_PARAMETER), *_NEXT_TAG)
_AFTER_TAG_NAME = Markers(">", "\n", "<")
_IN_TAG = Markers(">", "\n", '"')
_IN_ATTRIBUTE = Markers('"', "\n", MARK)
_ATTRIBUTE = re.compile(r"""\b(name|string)\s*=\s*(?:"([^"]*)"|'([^']*)'|([\w.-]+))""")
_STATED_TYPES = {"true": frozenset({"string"}), "false": schemas.TYPES}  # by `string=`


def read_block(scan: Scanner, calls: CallCollector) -> Steps[bool]:
    """True with no call for markup that holds nothing: a stray closer, or an empty block."""
    if (yield from scan.accept(_ANY_CLOSER)):
        return (yield from _skip_tag_name(scan)) and not calls.quoted
    block = yield from _read_block_opener(scan)
    on_own_line = calls.starts_line or (block and (yield from scan.peek()) == "\n")
    is_closed = False
    while tag := (yield from scan.accept_after_space(_IN_BLOCK)):
        marked = MARK in block + tag
        if tag not in _INVOKES:
            is_closed = tag != ANY_CLOSER or (yield from _skip_tag_name(scan))
        elif is_closed and not marked:
            scan.put_back(tag)
            break
        elif not ((marked or on_own_line) and (yield from _read_invoke(scan, calls, marked))):
            return False
    is_empty_block = is_closed and MARK in block and block.endswith("calls>") and not calls.quoted
    return calls.count > 0 or is_empty_block


def _read_block_opener(scan: Scanner) -> Steps[str]:
    """Any marked tag may be a misspelt one. Empty if the model began with an invoke."""
    tag = (yield from scan.accept(_OPEN_BLOCK)) or ""
    if tag in _INVOKES:
        scan.put_back(tag)
        return ""
    if tag == ANY_OPENER:
        yield from _skip_tag_name(scan)
    return tag


def _skip_tag_name(scan: Scanner) -> Steps[bool]:
    """The rest of a tag that has no attributes. False if it has no closing bracket."""
    _, end = yield from scan.read(_AFTER_TAG_NAME)
    if end != ">":
        scan.put_back(end or "")
    return end == ">"


def _read_invoke(scan: Scanner, calls: CallCollector, marked: bool) -> Steps[bool]:
    attributes = yield from _read_attributes(scan, may_end_with_line=marked)
    if attributes is None:
        return False
    name = attributes["name"]
    if "/" in attributes:
        return calls.begin(name, marked=marked) and calls.end()
    tag = yield from _read_next_tag(scan, calls)
    has_json_body = tag is None and (yield from scan.peek()) == "{"
    if not (tag or has_json_body) or not calls.begin(name, marked=marked):
        return False
    if has_json_body:
        if not (yield from read_value(scan, calls.write)):
            return False
        tag = yield from _read_next_tag(scan, calls)
        return _close_invoke(scan, calls, tag)
    arguments = RawArguments(calls)
    while tag and tag.endswith("parameter "):
        if not (yield from _read_parameter(scan, calls, arguments, marked=MARK in tag)):
            return False
        tag = yield from _read_next_tag(scan, calls)
    # With no tag to end it, a call is whole only if the model meant to stop and gave all it must.
    if tag is None and not (scan.ran_out and not scan.truncated and arguments.has_required):
        return False
    arguments.close()
    return _close_invoke(scan, calls, tag)


def _read_next_tag(scan: Scanner, calls: CallCollector) -> Steps[str | None]:
    """Within an invoke. A misspelt or repeated closer counts only if no other tag follows it."""
    closer = None
    while (tag := (yield from scan.accept_after_space(_IN_INVOKE))) == ANY_CLOSER:
        calls.was_repaired = True
        closer = CLOSE_INVOKE if (yield from _skip_tag_name(scan)) else None
    is_cut_off = scan.truncated and scan.ran_out
    return tag or (None if is_cut_off else closer)


def _close_invoke(scan: Scanner, calls: CallCollector, tag: str | None) -> bool:
    if tag and not tag.endswith("invoke>"):
        scan.put_back(tag)  # the closer was left out
    calls.was_repaired |= tag != CLOSE_INVOKE
    return calls.end()


def _read_attributes(scan: Scanner, *, may_end_with_line: bool) -> Steps[dict[str, str] | None]:
    """The rest of an opening tag, which must have a name. The key "/" says it closes itself."""
    pieces: list[str] = []
    while (end := (yield from scan.until(_IN_TAG, pieces.append))) == '"':
        value, end = yield from scan.read(_IN_ATTRIBUTE)
        if end != '"':
            pieces.append(f'"{value.rstrip(">")}"')
            break
        pieces.append(f'"{value}"')
    text = "".join(pieces)
    attributes = {key: "".join(forms) for key, *forms in _ATTRIBUTE.findall(text)}
    if text.rstrip().endswith("/"):
        attributes["/"] = ""
    is_closed = end == ">" or (end == "\n" and may_end_with_line)
    return attributes if is_closed and "name" in attributes else None


def _read_parameter(
    scan: Scanner, calls: CallCollector, arguments: RawArguments, *, marked: bool
) -> Steps[bool]:
    attributes = yield from _read_attributes(scan, may_end_with_line=False)
    if attributes is None:
        return False
    name = attributes["name"]
    stated = _STATED_TYPES.get(attributes.get("string", "").lower())
    arguments.begin_value(name, stated or property_types(calls.schema, name))
    is_closed = yield from _read_raw_value(scan, arguments.write, marked=marked)
    if is_closed:
        arguments.end_value()
    return is_closed


def _read_raw_value(scan: Scanner, sink: Sink, *, marked: bool) -> Steps[bool]:
    ends = _AFTER_MARKED_VALUE if marked else _AFTER_BARE_VALUE
    while True:
        end = yield from scan.until(ends, sink)
        if end not in _BARE_ENDINGS or not (yield from scan.peek()):
            break
        sink(end)
    scan.put_back(_NEXT_TAG.get(end or "", ""))
    return end is not None
