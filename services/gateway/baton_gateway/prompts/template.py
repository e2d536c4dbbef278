"""Renders a Jinja chat template as transformers does."""

from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import jinja2

from baton_core.errors import RequestError, StartupError
from baton_gateway import jsontext
from baton_gateway.calls.base import CallFormat, as_declared
from baton_gateway.prompts.sandbox import Sandbox
from baton_gateway.prompts.template_files import Templates
from baton_gateway.prompts.tool_support import ToolSupport
from baton_gateway.request import Conversation, Message

# Stands at the end of a message that is to be continued. Like QUOTE, no request can hold it.
_CUT = "\ud801"


class NamedTemplates:
    """A model may have another template for conversations with tools."""

    def __init__(
        self, sources: Templates, tokens: dict[str, str], call_format: CallFormat | None
    ) -> None:
        formats = {
            source: ToolSupport(Template(source, sources.origin, tokens), call_format)
            for source in {sources.default, sources.tool_use}
        }
        self._default = formats[sources.default]
        self._tool_use = formats[sources.tool_use]

    def render(self, conversation: Conversation) -> str:
        return (self._tool_use if conversation.tools else self._default).render(conversation)


class Template:
    def __init__(self, source: str, origin: str, tokens: dict[str, str]) -> None:
        """`tokens` are variables such as `bos_token`; `origin` names the source in errors."""
        sandbox = Sandbox()
        try:
            self._template = sandbox.load(source, tokens)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"{origin}, line {error.lineno}: {error.message}") from None
        if "messages" not in source:
            raise StartupError(f"{origin} is not a chat template: it never uses `messages`")
        self._reserved = {*tokens, *sandbox.globals}

    def render(self, conversation: Conversation) -> str:
        text = self._text(conversation)
        if conversation.ending == "continue":
            return _up_to_the_cut(text)
        if conversation.ending == "reply" and conversation.messages[-1].role == "assistant":
            # Some templates open a turn only after a user, so take the opening from there.
            with suppress(RequestError):
                if not self._opening(conversation):
                    asked = [*conversation.messages, Message("user", "Hello")]
                    text += self._opening(replace(conversation, messages=asked))
        return text

    def _opening(self, conversation: Conversation) -> str:
        """What `add_generation_prompt` adds."""
        opened = self._text(conversation)
        closed = self._text(replace(conversation, ending="closed"))
        return opened[len(commonprefix([opened, closed])) :]  # noqa: RUF071 (these are not paths)

    def _text(self, conversation: Conversation) -> str:
        try:
            try:
                return self._render(conversation, arguments_as_text=False)
            except TypeError:  # some templates add the arguments to a string
                return self._render(conversation, arguments_as_text=True)
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"The chat template cannot render this conversation: {error}", "messages"
            ) from None

    def _render(self, conversation: Conversation, *, arguments_as_text: bool) -> str:
        messages = [_as_dict(each, arguments_as_text) for each in conversation.messages]
        if conversation.ending == "continue":
            messages[-1]["content"] += _CUT + "\t"  # the tab shows whether the template trims
        given = conversation.template_variables
        variables = {name: given[name] for name in given.keys() - self._reserved}
        if conversation.effort is not None:
            variables.setdefault("reasoning_effort", conversation.effort)
        if conversation.thinking is not None:
            variables["thinking"] = variables["enable_thinking"] = conversation.thinking
        return self._template.render(
            {"documents": None, **variables},
            messages=messages,
            tools=[as_declared(tool) for tool in conversation.tools] or None,
            add_generation_prompt=conversation.ending == "reply",
        )


def _up_to_the_cut(text: str) -> str:
    before, cut, after = text.partition(_CUT)
    if not cut:
        raise RequestError("The chat template drops the message to continue.", "messages")
    return before if after.startswith("\t") else before.rstrip()


def _as_dict(message: Message, arguments_as_text: bool) -> dict[str, Any]:
    encode = jsontext.dumps if arguments_as_text else dict
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": encode(call.arguments)},
        }
        for call in message.calls
    ]
    optional = {
        "name": message.name or message.tool,
        "tool_call_id": message.call_id,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}
