"""The stored format of responses. Encoding and decoding block, and belong on a thread."""

import json
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton_gateway import jsontext
from baton_gateway.dialects.base import Json
from baton_gateway.dialects.responses.items import Item, item_id

KIND = "response"
POINTER_KIND = "response-input"


class Turn(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one response adds to the turn before it."""

    id: str
    changes: Json  # to the response object, apart from its id and output
    input: list[Item]
    output: list[Item]
    follows_output: bool = False  # the earlier turn's output stands before this input
    has_branch: bool = False  # a turn in another record continues this one
    is_deleted: bool = False  # and kept only for the turns that continue it


@dataclass(frozen=True, slots=True)
class Record:
    """Turns that each continue the one before."""

    tenant: str | None
    parent: str | None  # the response that the first turn continues
    turns: list[Turn]
    size: int = 0  # in bytes, uncompressed, when it was read
    is_version_1: bool = False


class UnknownFormatError(Exception):
    pass


class _Envelope(Struct, forbid_unknown_fields=True):
    version: Literal[2]
    tenant: str | None
    parent: str | None
    turns: bytes  # compressed JSON, or the fields of a short turn would outweigh its text


class _Pointer(Struct):
    """Filed under the digest of a response's input."""

    version: Literal[2]
    response: str


def encode_pointer(response_id: str) -> bytes:
    return msgspec.json.encode(_Pointer(2, response_id))


def decode_pointer(stored: bytes | None) -> str | None:
    try:
        return msgspec.json.decode(stored or b"", type=_Pointer).response
    except (ValueError, RecursionError):
        return None


def encode(record: Record) -> bytes:
    turns = zlib.compress(msgspec.json.encode(record.turns), level=3)
    return msgspec.json.encode(_Envelope(2, record.tenant, record.parent, turns))


def decode(name: str, stored: bytes) -> Record:
    try:
        fields = json.loads(stored)  # version 1 may hold `Infinity`, which msgspec does not read
        if isinstance(fields, dict) and fields.get("version") == 1:
            return _from_version_1(name, msgspec.convert(fields, _Record1), len(stored))
        envelope = msgspec.convert(fields, _Envelope)
        text = zlib.decompress(envelope.turns)
        turns = msgspec.json.decode(text, type=list[Turn])
    except (ValueError, RecursionError, zlib.error) as error:
        raise UnknownFormatError(str(error)) from None
    return Record(envelope.tenant, envelope.parent, turns, len(text))


# Version 1 kept none of these.
_FIELDS_OF_VERSION_1: Json = {
    "object": "response",
    "created_at": 0,
    "completed_at": None,
    "status": "completed",
    "incomplete_details": None,
    "error": None,
    "usage": None,
    "model": "",
    "store": True,
    "background": False,
    "service_tier": "default",
    "previous_response_id": None,
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": None,
    "truncation": "disabled",
    "max_output_tokens": None,
    "max_tool_calls": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_logprobs": 0,
    "metadata": {},
    "prompt_cache_key": None,
    "safety_identifier": None,
}


class _Call1(Struct, forbid_unknown_fields=True):
    id: str
    name: str
    arguments: dict[str, Any]


class _Message1(Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str
    calls: list[_Call1]
    call_id: str
    name: str

    def items(self) -> list[Item]:
        if self.role == "tool":
            return [Item("function_call_output", self.content, call_id=self.call_id)]
        items = [Item("reasoning", self.reasoning)] if self.reasoning else []
        if self.content or not (self.reasoning or self.calls):
            items.append(Item("message", self.content, role=self.role))
        for call in self.calls:
            arguments = jsontext.dumps(call.arguments)
            items.append(Item("function_call", arguments, call_id=call.id, name=call.name))
        return items


class _Record1(Struct):
    """A whole conversation, named for the response that is its last message."""

    messages: list[_Message1]
    tenant: str | None = None


def _from_version_1(response_id: str, record: _Record1, size: int) -> Record:
    *history, reply = record.messages
    given = [item for message in history for item in message.items()]
    output = [replace(item, id=item_id(response_id, i)) for i, item in enumerate(reply.items())]
    turn = Turn(response_id, _FIELDS_OF_VERSION_1, given, output)
    return Record(record.tenant, None, [turn], size, is_version_1=True)
