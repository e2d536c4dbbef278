"""The files that users hand these commands, and those that the commands save."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from baton_core.errors import StartupError
from baton_core.text_files import read_text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None


def check_writable(path: Path) -> None:
    """Before the work, so that no result is lost to a mistyped path."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"{path} cannot be written: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"{path} cannot be written: it is a folder, or is not yours to change")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ").replace("Field required", "has no value")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StartupError(
            f"{purpose} needs {error.name or module}: pip install 'baton-serve[{extra}]'"
        ) from None


class Stored(BaseModel):
    """A saved result. Its `format` and `version` are checked before anything else is believed."""

    written_by: ClassVar[str]
    format: str
    version: int

    @classmethod
    def parse(cls, content: Any, path: Path) -> Self:
        name, version = (cls.model_fields[key].default for key in ("format", "version"))
        if not isinstance(content, dict) or content.get("format") != name:
            raise StartupError(f"{path} was not written by {cls.written_by}")
        if content.get("version") != version:
            raise StartupError(
                f"{path} has version {content.get('version')!r}, and this Baton reads {version}"
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise StartupError(f"{path} is damaged: {first_problem(error)}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), path)

    def as_json(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent)

    def save(self, path: Path, indent: int | None = None) -> None:
        try:
            path.write_text(self.as_json(indent) + "\n")
        except OSError as error:
            raise StartupError(f"{path} cannot be written: {error.strerror}") from None
