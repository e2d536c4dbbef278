"""Makes settings of a translated command line, and finds everything that is wrong with them."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from baton_cli.flags.translating import collecting
from baton_cli.peers.translation import Translation
from baton_core.settings import Settings, flag
from baton_core.settings.access import SECRETS


def validate(line: Translation, problems: dict[str, str]) -> Settings | None:
    """Adds to `problems`. None if there are no settings to go on with."""
    settings = _load(line, problems)
    if settings is None:
        return None
    formulas = [(name, line.origins[name], each) for name, each in line.formulas.items()]
    formulas += line.amendments
    # In the settings' own order, so that a formula sees the results of those declared before it.
    order = list(Settings.model_fields)
    for name, origin, formula in sorted(formulas, key=lambda each: order.index(each[0])):
        line.flag = origin
        with collecting(problems, line):
            line.set(name, formula(settings))
            settings = settings.changed(**{name: line.values[name]})
    if formulas:
        settings = _load(line, problems)
    if settings and settings.model_path:
        for origin, check in line.checks:
            line.flag = origin
            with collecting(problems, line):
                check(settings)
    return settings


def _load(line: Translation, problems: dict[str, str]) -> Settings | None:
    try:
        return Settings(**line.values)
    except ValidationError as error:
        errors = [*error.errors(), *_errors_of_sections(line.values)]
    refused = list(problems)
    for details in errors:
        message = details["msg"].removeprefix("Value error, ")
        if details["loc"]:
            message = f"{_culprit(line, details)}: {message}"
        elif set(refused) & set(message.split()):  # it follows from that flag's refusal
            continue
        problems[message] = message
    return None


def _errors_of_sections(values: dict[str, Any]) -> Iterator[ErrorDetails]:
    """pydantic checks flags against each other only if all are valid, and stops at the first."""
    sections: Any = Settings.__bases__
    for section in sections:
        try:
            section(**{name: values[name] for name in section.model_fields if name in values})
        except ValidationError as error:
            yield from error.errors()


def _culprit(line: Translation, details: ErrorDetails) -> str:
    name = str(details["loc"][0])
    value = "" if name in SECRETS else f" {details['input']}"
    origin = line.origins.get(name)
    if origin is None:
        return f"{flag(name)}{value} (from BATON_{name.upper()})"
    return f"{flag(name)}{value}" + ("" if origin == flag(name) else f" (from {origin})")
