"""Gives a command one flag for every setting, so that each is declared in `Settings` alone."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from baton_core.errors import StartupError
from baton_core.settings import Settings, flag

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_Model = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder of safetensors.")
]


def with_settings(command: Callable[..., None], *, needs_model: bool = True) -> Callable[..., None]:
    """The command's first parameter receives the settings. Its others stay options of its own."""
    _, *own = inspect.signature(command).parameters.values()
    names = [name for name in Settings.model_fields if name not in {p.name for p in own}]

    @wraps(command)
    def run(model: str | None, **options: Any) -> None:
        given = {name: value for name in names if (value := options.pop(name)) is not None}
        if model and given.setdefault("model_path", model) != model:
            raise StartupError(f"the model is given twice: {model} and {given['model_path']}")
        settings = Settings.load(**given)
        if needs_model and not settings.model_path:
            raise StartupError("no model was given; name a folder or a model on the hub")
        command(settings, **options)

    parameters = [
        inspect.Parameter("model", _KEYWORD, default=None, annotation=_Model),
        *(parameter.replace(kind=_KEYWORD) for parameter in own),
        *(_option(name, Settings.model_fields[name]) for name in names),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here, for `Settings` to validate as it does the variables."""
    extra: Any = field.json_schema_extra
    option = typer.Option(
        flag(name),
        *extra["aliases"],
        help=f"{field.description} Default: {field.default}."
        if field.default
        else field.description,
        metavar="|".join(_choices(field.annotation)) or "VALUE",
        show_default=False,
    )
    annotation = bool | None if field.annotation is bool else str | None
    return inspect.Parameter(name, _KEYWORD, default=None, annotation=Annotated[annotation, option])


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]
