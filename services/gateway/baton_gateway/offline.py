"""The gateway's prompt formats and parsers without a server, for the command line."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from baton_core.errors import RequestError, StartupError
from baton_core.settings import Settings
from baton_gateway import families, jsontext
from baton_gateway.dialects.base import Fields, Json
from baton_gateway.dialects.chat import ChatFields, message_of
from baton_gateway.dialects.chat_input import ChatTool
from baton_gateway.events import Reply
from baton_gateway.model import Model
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.output.processor import finish_cause
from baton_gateway.prompts import history
from baton_gateway.reasoning import THINK_TAGS, ReasoningFormat
from baton_gateway.request import Conversation
from baton_gateway.tokenizer import unquote


def renderer(settings: Settings, family_name: str | None) -> Callable[[str], str]:
    """A function from the body of a chat request to its prompt."""
    with_encoders = {family.name: family for family in families.FAMILIES if family.encoder}
    choices = ", ".join(with_encoders)
    if family_name is not None:
        if family_name not in with_encoders:
            raise StartupError(f"--format {family_name}: choose from {choices}, or name a model")
        return partial(_encode, with_encoders[family_name])
    if not settings.model_path:
        raise StartupError(f"name a model, or pass --format with one of {choices}")
    model = Model(settings)
    model.warn_of_mismatch()
    return lambda body: unquote(model.render(_conversation(body, model.part_separator)).prompt)


def _encode(family: families.Family, body: str) -> str:
    assert family.encoder is not None
    return family.encoder.render(history.normalize(_conversation(body, family.part_separator)))


def _conversation(body: str, part_separator: str) -> Conversation:
    return ChatFields.parse(body, part_separator=part_separator).conversation()


class Output(Fields):
    """One output of a model, and what its request said."""

    format: str
    output: str
    tools: tuple[ChatTool, ...] = ()
    thinking: bool = False  # the prompt ended inside an open think block
    finish: Literal["stop", "length"] = "stop"


def parse_lines(text: str, chunk: int | None) -> Iterator[str]:
    """For each line of JSON, a line with the message and finish reason of the chat API."""
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield jsontext.dumps(_parse(Output.parse(line, "it"), chunk))
            except RequestError as error:
                raise RequestError(f"line {number}: {error}") from None


def _parse(case: Output, chunk: int | None) -> Json:
    call_format = families.call_format_named(case.format)
    if call_format is None:
        choices = ", ".join(families.call_formats())
        raise RequestError(f"format is one of {choices}, not {case.format!r}")
    tools = [tool.function.typed() for tool in case.tools]
    reasoning = _reasoning_beside(call_format.name)
    parser = Parser(Syntax(call_format, tools, reasoning, starts_thinking=case.thinking))
    size = chunk or len(case.output) or 1
    truncated = case.finish == "length"
    pieces = (case.output[start : start + size] for start in range(0, len(case.output), size))
    events = [event for piece in pieces for event in parser.feed(piece)]
    reply = Reply([*events, *parser.finish(truncated=truncated)])
    cause = finish_cause(truncated=truncated, has_calls=bool(reply.calls))
    return {"message": message_of(reply), "finish_reason": cause}


def _reasoning_beside(call_format: str) -> ReasoningFormat:
    """That of the family which writes its calls in this format."""
    for family in families.FAMILIES:
        if family.reasoning and family.call_format and family.call_format.name == call_format:
            return family.reasoning
    return THINK_TAGS
