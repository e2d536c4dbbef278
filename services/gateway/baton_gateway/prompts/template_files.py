"""Finds a model's chat templates, in every place where transformers keeps them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_core.text_files import read_text


@dataclass(frozen=True, slots=True)
class Templates:
    """The Jinja source for conversations without tools, and for those with them."""

    default: str
    tool_use: str
    origin: str  # names them in errors


def own_templates(folder: Path, tokenizer_config: dict[str, Any]) -> Templates | None:
    """Any template file replaces all the templates of tokenizer_config.json."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/[!.]*.jinja")}
    given = (
        {name: _read(path) for name, path in paths.items() if path.exists()}
        or tokenizer_config.get("chat_template")
        or read_json(folder / "chat_template.json", required=False).get("chat_template")
    )
    return _choose(given, f"the chat template of {folder}") if given else None


def read_templates(path: Path) -> Templates:
    """From Jinja, or from JSON that holds it, such as a tokenizer_config.json."""
    source = _read(path)
    try:
        content = json.loads(source)
    except ValueError as error:
        if path.suffix.lower() == ".json":
            raise StartupError(f"{path} cannot be read as JSON: {error}") from None
        return _choose(source, str(path))
    if isinstance(content, dict) and "default" not in content:
        if "chat_template" not in content:
            raise StartupError(f"{path} is JSON without a chat_template; give a Jinja template")
        content = content["chat_template"]
    return _choose(content, str(path))


def _choose(given: object, origin: str) -> Templates:
    """`given` is one template, or several by name, as a list or as an object."""
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        given = {each.get("name"): each.get("template") for each in given}
    named = given if isinstance(given, dict) else {"default": given}
    default = named.get("default", named.get("tool_use"))
    tool_use = named.get("tool_use", default)
    if not (isinstance(default, str) and isinstance(tool_use, str)):
        raise StartupError(
            f"{origin} has no text named default among {list(named)}; give one with --chat-template"
        )
    return Templates(default, tool_use, origin)


def _read(path: Path) -> str:
    source = read_text(path.expanduser())
    if not source.strip():
        raise StartupError(f"the chat template {path} is empty")
    return source
