"""Refuses a checkpoint from its small files, before any weight is fetched."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from baton_core.errors import StartupError


def refuse_other_formats(folder: Path, config: dict[str, Any]) -> None:
    if config.get("quantization"):
        raise StartupError(
            f"{folder / 'config.json'} declares quantization in MLX's format, which Baton "
            "does not read"
        )
    if (path := folder / "adapter_config.json").exists():
        raise StartupError(f"{path} declares a PEFT adapter; merge it, and remove that file")


def unsupported(path: Path, key: str, error: ValidationError) -> StartupError:
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ")
    if not isinstance(first["input"], dict):
        cause += f", not {json.dumps(first['input'], default=str)}"
    return StartupError(f"{path} is not supported: {key}: {cause}")
