"""The parts of a message, in any dialect's spelling, as text for a model that reads only text."""

from base64 import b64decode
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from baton_core.errors import StartupError
from baton_core.text_files import decode_text
from baton_gateway import jsontext, limits
from baton_gateway.dialects.base import Fields, join_message, join_parts

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
# The first of these words in a part's type says what the part is.
_MEDIA = {
    "image": "An image",
    "screenshot": "An image",
    "audio": "A recording",
    "video": "A video",
    "file": "A file",
    "document": "A file",
    "resource": "A file",
    "media": "A file",
}


class ContentPart(Fields):
    """Text or reasoning. A text document, a search result or a tool reference is text too."""

    type: str = "text"
    text: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if _is_reasoning(given):
            return {"type": "reasoning", "text": _reasoning_in(given)}
        text = _text_in(given)
        return given if text is None else {"text": text}

    @field_validator("type")
    @classmethod
    def _is_readable(cls, kind: str) -> str:
        if kind not in (*_TEXT_TYPES, "reasoning"):
            raise ValueError(f"this model reads only text, and this {kind[:64]!r} part has none")
        return kind


def with_notes(content: Any) -> Any:
    """`content`, with a short note in place of each part that the model cannot read."""
    if isinstance(content, list):
        return [part if _is_reasoning(part) else _text_or_note(part) for part in content]
    return _text_or_note(content)


def _joined_if_all_text(content: Any, info: ValidationInfo) -> Any:
    """Most parts are text, and a model of each would take ten times as long."""
    if not isinstance(content, list):
        return content
    texts = [text for text in map(_text_in, content) if text is not None]
    return join_message(texts, info) if len(texts) == len(content) else content


# What a user wrote. An image is refused, since an answer that ignored it would mislead.
Content = Annotated[
    str | Annotated[list[ContentPart], Field(max_length=limits.CONTAINERS, fail_fast=True)],
    BeforeValidator(_joined_if_all_text),
]
# What a tool or a model wrote. Clients send it again in every turn, so nothing in it is refused.
HistoryContent = Annotated[Content, BeforeValidator(with_notes)]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return join_parts(part.text or part.refusal for part in content if part.type != "reasoning")


def reasoning_of(content: Content) -> str:
    if isinstance(content, str):
        return ""
    return join_parts(part.text for part in content if part.type == "reasoning" and part.text)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_TYPES


def _reasoning_in(part: dict[str, Any]) -> str:
    thought = part.get("thinking") or part.get("reasoning") or part.get("text")
    return _flatten(thought) if thought else ""


def _text_in(part: Any) -> str | None:
    match part:
        case str():
            return part
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"text": str(text)} if part.get("type") in (None, *_TEXT_TYPES):
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _headed(text, part.get("title"), part.get("context"))
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _headed(_flatten(content), part.get("title"), part.get("context"))
        case {"type": "search_result", "content": content}:
            return _headed(_flatten(content), part.get("title"), part.get("source"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return _headed(text, resource.get("uri"))
        case {"type": "resource_link", "uri": str(uri)}:
            return _headed(uri, part.get("name"))
        case {"type": "file", "file": dict(file)}:
            return _text_file(file)
        case {"type": "input_file"}:
            return _text_file(part)
    return None


def _text_file(file: dict[str, Any]) -> str | None:
    """OpenAI's APIs carry a file as a data URL."""
    header, _, encoded = str(file.get("file_data")).partition(";base64,")
    if not header.startswith(("data:text/", "data:application/json")):
        return None
    try:
        text = decode_text(b64decode(encoded), "the file", newline="")
    except (StartupError, ValueError):
        return None
    return _headed(text, file.get("filename"))


def _text_or_note(part: Any) -> str:
    if (text := _text_in(part)) is not None:
        return text
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    for word, subject in _MEDIA.items():
        if word in kind:
            return f"[{subject} was left out here, since you can read only text.]"
    return jsontext.dumps(part)


def _flatten(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    return join_parts(map(_text_or_note, parts))


def _headed(text: str, *headings: object) -> str:
    return join_parts([*(each for each in headings if each and isinstance(each, str)), text])
