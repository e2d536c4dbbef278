"""`baton render` and `baton parse`: the prompt for a request, and the message for an output."""

import sys
from typing import Annotated

import typer

from baton_core.errors import RequestError, StartupError
from baton_core.settings import Settings
from baton_core.text_files import decode_text


def render(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None,
    prompt_format: Annotated[
        str | None,
        typer.Option("--format", help="A family with a built-in encoder, in place of a model."),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file to use instead of the model's format.")
    ] = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(help="Call format. Default: the model's.")
    ] = None,
) -> None:
    """Read a chat request (JSON) on stdin, and print exactly its prompt."""
    from baton_gateway import offline

    flags = {
        "model_path": model,
        "chat_template": chat_template,
        "tool_call_parser": tool_call_parser,
    }
    try:
        if prompt_format and chat_template:
            raise StartupError("give --format or --chat-template, not both")
        settings = Settings.load(**{name: value for name, value in flags.items() if value})
        renderer = offline.renderer(settings, prompt_format)
        _write(renderer(_read_stdin()))
    except (RequestError, StartupError) as error:
        raise _fail(error) from None


def parse(
    chunk: Annotated[
        int | None, typer.Option(min=1, help="Characters to feed at a time. Default: all.")
    ] = None,
) -> None:
    """Read model outputs (JSON Lines) on stdin, and print the chat message that each becomes."""
    from baton_gateway import offline

    try:
        for line in offline.parse_lines(_read_stdin(), chunk):
            _write(line + "\n")
    except (RequestError, StartupError) as error:
        raise _fail(error) from None


def _read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(), "the input")


def _write(text: str) -> None:
    """As UTF-8 and with line ends untouched, whatever the locale."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _fail(error: Exception) -> typer.Exit:
    typer.echo(f"error: {error}", err=True)
    return typer.Exit(1)
