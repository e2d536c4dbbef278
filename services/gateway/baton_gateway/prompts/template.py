"""Renders a Jinja chat template as transformers does, in a sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_core.errors import RequestError, StartupError
from baton_gateway import jsontext
from baton_gateway.calls.base import CallFormat
from baton_gateway.request import Conversation, Message
from baton_gateway.tokenizer import QUOTE

_NOT_ASCII = re.compile(f"[^\\x00-\\x7f{QUOTE}]")
# Stands at the end of a message that is to be continued. Like QUOTE, no request can hold it.
_CUT = "\ud801"


class Template:
    def __init__(
        self, source: str, origin: str, tokens: dict[str, str], call_format: CallFormat | None
    ) -> None:
        """`tokens` are variables such as `bos_token`; `origin` names the source in errors."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source, globals=tokens)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"{origin}, line {error.lineno}: {error.message}") from None
        if "messages" not in source:
            raise StartupError(f"{origin} is not a chat template: it never uses `messages`")
        self._reserved = {*tokens, *environment.globals}
        # granite's template passes over `tool_calls`, which would lose them from the history.
        self._call_writer = None if "tool_calls" in source else call_format

    def render(self, conversation: Conversation) -> str:
        try:
            try:
                text = self._render(conversation, arguments_as_text=False)
            except TypeError:  # DeepSeek's templates add the arguments to a string
                text = self._render(conversation, arguments_as_text=True)
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"The chat template cannot render this conversation: {error}", "messages"
            ) from None
        if conversation.ending != "continue":
            return text
        if _CUT not in text:
            raise RequestError("The chat template drops the message to continue.", "messages")
        return text.partition(_CUT)[0]

    def _render(self, conversation: Conversation, *, arguments_as_text: bool) -> str:
        messages = [self._as_dict(each, arguments_as_text) for each in conversation.messages]
        if conversation.ending == "continue":
            messages[-1]["content"] += _CUT
        given = conversation.template_variables
        variables = {name: given[name] for name in given.keys() - self._reserved}
        if conversation.thinking is not None:
            variables["thinking"] = variables["enable_thinking"] = conversation.thinking
        tools = [{"type": "function", "function": tool.definition} for tool in conversation.tools]
        return self._template.render(
            {"documents": None, **variables},
            messages=messages,
            tools=tools or None,
            add_generation_prompt=conversation.ending == "reply",
        )

    def _as_dict(self, message: Message, arguments_as_text: bool) -> dict[str, Any]:
        optional = {
            "name": message.name,
            "tool_call_id": message.call_id,
            "reasoning_content": message.reasoning,
        }
        result: dict[str, Any] = {"role": message.role, "content": message.content}
        result |= {key: value for key, value in optional.items() if value}
        if message.calls and self._call_writer:
            result["content"] += self._call_writer.write(message.calls)
        elif message.calls:
            encode = jsontext.dumps if arguments_as_text else dict
            result["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": encode(call.arguments)},
                }
                for call in message.calls
            ]
        return result


class _GenerationTag(Extension):
    """`{% generation %}` marks what to train on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    text = json.dumps(value, ensure_ascii=False, **options)
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
