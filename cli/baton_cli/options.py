"""Gives a command one flag for every setting, so that each is declared in `Settings` alone.

Typer lists those flags in the help. `baton_cli.flags` reads them, together with the peers'.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from baton_cli.flags import read_command_line
from baton_cli.flags.arguments import split_words
from baton_core.settings import Settings, flag

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_ARGUMENTS = "baton.arguments"
_EPILOG = (
    "The server flags of SGLang and vLLM are taken too. Each is translated, accepted with a line "
    "that says why it has no effect, or refused with what to do instead."
)
_Model = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder of safetensors.")
]
_Config = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A YAML file of flags, which the command line overrides."),
]


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    """Its first parameter receives the `CommandLine`. Its others stay options of its own."""
    _, *own = inspect.signature(command).parameters.values()
    own_names = [parameter.name for parameter in own]

    @wraps(command)
    def run(context: typer.Context, **options: Any) -> None:
        line = read_command_line(command.__name__, context.meta[_ARGUMENTS])
        command(line, **{name: options[name] for name in own_names})

    sections: Any = reversed(Settings.__bases__)
    parameters = [
        inspect.Parameter("context", _KEYWORD, annotation=typer.Context),
        inspect.Parameter("model", _KEYWORD, default=None, annotation=_Model),
        *(parameter.replace(kind=_KEYWORD) for parameter in own),
        inspect.Parameter("config", _KEYWORD, default=None, annotation=_Config),
        *(
            _option(name, field, section.__name__.removesuffix("Settings"))
            for section in sections
            for name, field in section.model_fields.items()
            if name not in own_names
        ),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(cls=_SettingsCommand, epilog=_EPILOG)(run)


class _SettingsCommand(TyperCommand):
    # Contexts and formatters are Click's in some releases of Typer, and its own in others.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            name: 1 if getattr(parameter, "is_flag", False) else 2
            for parameter in self.get_params(ctx)
            for name in parameter.opts
            if not _topic(parameter) and name != "--config"
        }

        def own_words(name: str, value: str) -> int:
            # plan's --device names a kind of GPU, and yet takes a line that is meant for serve.
            is_setting = name == "--device" and value in ("auto", "cuda")
            return 0 if is_setting else own.get(name, 0)

        # vLLM's --help=TOPIC shows the help too.
        words = ["--help" if word.startswith("--help=") else word for word in args]
        arguments = ctx.meta[_ARGUMENTS] = split_words(words, own_words)
        return super().parse_args(ctx, arguments.own)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                general = f"{parameter.param_type_name.capitalize()}s"
                topics[_topic(parameter) or general].append(record)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl(records)


def _topic(parameter: object) -> str | None:
    return getattr(parameter, "rich_help_panel", None)


def _option(name: str, field: FieldInfo, topic: str) -> inspect.Parameter:
    extra: Any = field.json_schema_extra
    option = typer.Option(
        flag(name),
        *extra["aliases"],
        help=f"{field.description} Default: {field.default}."
        if field.default
        else field.description,
        metavar="|".join(_choices(field.annotation)) or "VALUE",
        show_default=False,
        rich_help_panel=topic,
    )
    annotation = bool | None if field.annotation is bool else str | None
    return inspect.Parameter(name, _KEYWORD, default=None, annotation=Annotated[annotation, option])


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]
