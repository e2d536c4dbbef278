"""Puts a conversation in the order that every prompt format assumes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from baton_core.errors import RequestError
from baton_gateway import jsontext, limits
from baton_gateway.request import Call, Conversation, Message
from baton_gateway.threads import stop_if_abandoned

T = TypeVar("T")

MISSING_RESULT = "(no result)"


def normalize(conversation: Conversation) -> Conversation:
    """Check the conversation, and follow each assistant's calls with one result each, in order."""
    _check_messages(conversation)
    _check_tools(conversation)
    conversation = replace(conversation, messages=list(_pair_results(conversation.messages)))
    if conversation.tool_choice.mode == "none":
        # A model that is shown tools will call them, and the call would come out as text.
        return replace(conversation, tools=())
    return conversation


def result_as_user_message(result: Message) -> Message:
    """For a result that has no place of its own in the prompt."""
    name = result.name or result.tool
    return Message("user", f"Result of the earlier call to {name}:\n{result.content}")


def map_strings(value: T, change: Callable[[str], str]) -> T:
    """A copy of `value` with `change` applied to every string in it, keys included."""
    stop_if_abandoned()
    mapped: Any = value
    if isinstance(value, str):
        mapped = change(value)
    elif isinstance(value, Mapping):
        mapped = {change(key): map_strings(item, change) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        mapped = [map_strings(item, change) for item in value]
    elif is_dataclass(value):
        kind: Any = type(value)
        mapped = kind(*(map_strings(getattr(value, each.name), change) for each in fields(value)))
    return mapped  # type: ignore[no-any-return]


def _check_messages(conversation: Conversation) -> None:
    messages = conversation.messages
    if not 0 < len(messages) <= limits.MESSAGES:
        raise RequestError(
            f"A conversation needs from 1 to {limits.MESSAGES} messages, not {len(messages)}.",
            "messages",
        )
    if conversation.ending != "continue":
        return
    if messages[-1].role != "assistant" or messages[-1].calls:
        raise RequestError(
            "Only an assistant message without tool calls can be continued.", "messages"
        )
    if output := conversation.output_format:
        raise RequestError(
            f"{output.field} binds a whole reply, so it cannot apply to a continued message.",
            output.field,
        )


def _check_tools(conversation: Conversation) -> None:
    tools = conversation.tools
    choice = conversation.tool_choice
    if len(tools) > limits.TOOLS:
        raise RequestError(f"{len(tools)} tools are above the limit of {limits.TOOLS}.", "tools")
    names: set[str] = set()
    for tool in tools:
        if tool.name in names:
            raise RequestError(f"Two tools are named {tool.name!r}.", "tools")
        names.add(tool.name)
        _check_size(tool.definition, f"The tool {tool.name!r}", "tools")
    if (output := conversation.output_format) and output.kind == "json":
        _check_size(output.value, "The output schema", output.field)
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    for name in (choice.name, *(choice.allowed or ())):
        if name is not None and name not in names:
            raise RequestError(f"tool_choice names {name!r}, which is no tool.", "tool_choice")


def _check_size(schema: object, subject: str, field: str) -> None:
    size = len(jsontext.dumps(schema).encode())
    if size > limits.SCHEMA_BYTES:
        raise RequestError(
            f"{subject} takes {size} bytes, above the limit of {limits.SCHEMA_BYTES}.", field
        )


def _pair_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Whatever was said between a call and its result comes after the results."""
    calls: Sequence[Call] = ()
    turn: list[Message] = []  # since the last assistant message
    tool_of: dict[str, str] = {}  # by the id of every call so far
    unanswered: Counter[str] = Counter()  # the ids of `calls`, which clients may repeat
    for message in messages:
        if message.role == "assistant":
            yield from _results_first(calls, turn)
            yield message
            calls = message.calls
            turn = []
            tool_of |= {call.id: call.name for call in calls if call.id}
            unanswered = Counter(call.id for call in calls)
        elif message.role != "tool" or message.call_id not in tool_of:
            turn.append(message)
        elif unanswered[message.call_id]:
            unanswered[message.call_id] -= 1
            turn.append(message)
        else:  # a tool that runs for long reports again, or late
            turn.append(result_as_user_message(replace(message, name=tool_of[message.call_id])))
    if turn:
        yield from _results_first(calls, turn)


def _results_first(calls: Sequence[Call], turn: list[Message]) -> Iterator[Message]:
    """Prompts match results to calls by position, and clients by id."""
    places: dict[str, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        places.setdefault(call.id, []).append(place)
    results: dict[int, Message] = {}
    unclaimed = []
    for result in (message for message in turn if message.role == "tool"):
        if places.get(result.call_id):
            results[places[result.call_id].pop()] = result
        else:
            unclaimed.append(result)
    vacant = (place for place in range(len(calls)) if place not in results)
    for result in unclaimed:
        # Position decides only where one side has no ids.
        vacancy = next(vacant, None)
        if vacancy is None or (result.call_id and calls[vacancy].id):
            raise RequestError(
                f"The tool result with id {result.call_id!r} answers no open call of the "
                "assistant message before it.",
                "messages",
            )
        results[vacancy] = result
    for place, call in enumerate(calls):
        result = results.get(place, Message("tool", MISSING_RESULT))
        yield replace(result, call_id=call.id, tool=call.name)
    yield from (message for message in turn if message.role != "tool")
