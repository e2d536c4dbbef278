"""The gateway's prompt formats and parsers without a server, for the command line."""

import json
from collections.abc import Callable, Iterator
from typing import Literal

from baton_core.errors import RequestError, StartupError
from baton_core.settings import Settings
from baton_gateway import calls, jsontext
from baton_gateway.dialects.base import Fields, Json
from baton_gateway.dialects.chat import ChatFields, message_of
from baton_gateway.dialects.chat_input import ChatTool
from baton_gateway.events import Reply
from baton_gateway.model import Model
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.output.processor import finish_cause
from baton_gateway.prompts import history
from baton_gateway.prompts.deepseek_v32 import DeepSeekV32
from baton_gateway.tokenizer import unquote


def renderer(settings: Settings, prompt_format: str | None) -> Callable[[bytes], str]:
    """A function from the body of a chat request to its prompt."""
    if prompt_format == "deepseekv32":
        return lambda body: DeepSeekV32().render(
            history.normalize(ChatFields.parse(body).conversation())
        )
    if prompt_format is not None:
        raise StartupError(f"--format {prompt_format}: only deepseekv32 is built in; name a model")
    if not settings.model_path:
        raise StartupError("name a model, or pass --format deepseekv32")
    model = Model(settings)
    model.warn_of_mismatch()
    return lambda body: unquote(model.render(ChatFields.parse(body).conversation()).prompt)


class Output(Fields):
    """One output of a model, and what its request said."""

    format: str
    output: str
    tools: tuple[ChatTool, ...] = ()
    thinking: bool = False  # the prompt ended inside an open think block
    finish: Literal["stop", "length"] = "stop"


def parse_lines(content: bytes, chunk: int | None) -> Iterator[str]:
    """For each line of JSON, a line with the message and finish reason of the chat API."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise RequestError(f"the input is not UTF-8 or UTF-16 text: {error}") from None
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            try:
                yield jsontext.dumps(_parse(Output.parse(line, "it"), chunk))
            except RequestError as error:
                raise RequestError(f"line {number}: {error}") from None


def _parse(case: Output, chunk: int | None) -> Json:
    if case.format not in calls.FORMATS:
        raise RequestError(f"format is one of {', '.join(calls.FORMATS)}, not {case.format!r}")
    tools = [tool.function.typed() for tool in case.tools]
    parser = Parser(
        Syntax(calls.FORMATS[case.format], tools, may_think=True, starts_thinking=case.thinking)
    )
    size = chunk or len(case.output) or 1
    truncated = case.finish == "length"
    pieces = (case.output[start : start + size] for start in range(0, len(case.output), size))
    events = [event for piece in pieces for event in parser.feed(piece)]
    reply = Reply([*events, *parser.finish(truncated=truncated)])
    cause = finish_cause(truncated=truncated, has_calls=bool(reply.calls))
    return {"message": message_of(reply), "finish_reason": cause}
