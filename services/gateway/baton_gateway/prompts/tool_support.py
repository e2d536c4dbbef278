"""Writes into the messages whatever a template would leave out: tools, calls and their results."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from baton_core.errors import RequestError
from baton_gateway.calls.base import CallFormat
from baton_gateway.prompts import PromptFormat
from baton_gateway.prompts.history import result_as_user_message
from baton_gateway.request import Call, Conversation, Message, Tool

# What a template leaves out is found by rendering these, and looking for them in the prompt.
_TOOL_MARK = "tool_7f3a9c1e"
_CALL_MARK = "call_7f3a9c1e"
_RESULT_MARK = "result_7f3a9c1e"


class ToolSupport:
    """A template, completed with the model's call format."""

    def __init__(self, template: PromptFormat, call_format: CallFormat | None) -> None:
        self._template = template
        self._call_format = call_format
        self._shows_calls = self._shows_results = True
        with suppress(RequestError):  # then it refuses a tool loop, and loses nothing
            self._try_tool_loops()

    def render(self, conversation: Conversation) -> str:
        history = conversation.messages
        if self._call_format:
            history = list(self._call_format.as_history(history))
        messages = [self._as_shown(message) for message in history]
        conversation = replace(conversation, messages=messages)
        if not conversation.tools or self._lists_tools(conversation):
            return self._template.render(conversation)
        if self._call_format and (description := self._call_format.describe(conversation.tools)):
            for described in _placements(description, messages):
                with suppress(RequestError):  # some templates refuse a system message
                    prompt = self._template.render(replace(conversation, messages=described))
                    if description.strip() in prompt:
                        return prompt
        raise RequestError("The chat template would leave the tools out of the prompt.", "tools")

    def _try_tool_loops(self) -> None:
        loops = [self._template.render(_tool_loop(rounds)) for rounds in range(3)]
        self._shows_calls = _CALL_MARK in loops[1]
        self._shows_results = _RESULT_MARK in loops[1]
        if self._call_format:
            # Some templates open a block of calls only in the first round.
            none, one, two = (prompt.count(self._call_format.openers[0]) for prompt in loops)
            self._shows_calls &= two - one >= one - none

    def _as_shown(self, message: Message) -> Message:
        if message.calls and self._call_format and not self._shows_calls:
            content = message.content + self._call_format.write(message.calls)
            return replace(message, content=content, calls=())
        if message.role == "tool" and not self._shows_results:
            return result_as_user_message(message)
        return message

    def _lists_tools(self, conversation: Conversation) -> bool:
        """Asked for each conversation, since a template may list them only beside some message."""
        marked = Tool(conversation.tools[-1].definition | {"name": _TOOL_MARK})
        trial = replace(conversation, tools=[*conversation.tools, marked])
        return _TOOL_MARK in self._template.render(trial)


def _tool_loop(rounds: int) -> Conversation:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    tool = Tool({"name": "f", "description": "F", "parameters": parameters})
    messages = [Message("user", "Hello")]
    for number in range(rounds):
        call = Call(f"{number:09}", tool.name, {"a": _CALL_MARK})
        messages.append(Message("assistant", calls=[call]))
        messages.append(Message("tool", _RESULT_MARK, call_id=call.id, tool=call.name))
    return Conversation(messages, [tool])


def _placements(description: str, messages: list[Message]) -> Iterator[list[Message]]:
    """After the system prompt, where the formats put it, or else before the user's first words."""
    first = next((i for i, each in enumerate(messages) if each.role != "system"), len(messages))
    system = messages[:first]
    rest = messages[first:]
    if system:
        extended = replace(system[-1], content=f"{system[-1].content}\n\n{description}")
        yield [*system[:-1], extended, *rest]
    else:
        yield [Message("system", description), *rest]
    if rest and rest[0].role == "user":
        extended = replace(rest[0], content=f"{description}\n\n{rest[0].content}")
        yield [*system, extended, *rest[1:]]
