"""Finds a model's folder, and reads the small files that gateway and workers both need."""

import json
from pathlib import Path
from typing import Any

from baton_core.errors import StartupError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def locate(model: str, *, weights: bool) -> Path:
    """The folder of `model`, a path or a hub name. Weights are downloaded only when asked for."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"the model folder {model} does not exist")

    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    try:
        patterns = _SMALL_FILES + (_WEIGHT_FILES if weights else [])
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own, httpx's and the OS's
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and the hub did not supply it: {cause}"
        ) from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A JSON object in any UTF encoding. A file that is not required may be absent."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path} is missing") from None
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def eos_tokens(folder: Path) -> frozenset[int]:
    """Every token that ends a reply, by `config.json` or `generation_config.json`."""
    tokens: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        listed = read_json(folder / name, required=False).get("eos_token_id")
        if listed is not None:
            tokens.update(listed if isinstance(listed, list) else [listed])
    return frozenset(tokens)
