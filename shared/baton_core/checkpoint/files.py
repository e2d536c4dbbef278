"""The JSON files of a model's folder, and the weight files that they name."""

import json
from pathlib import Path
from typing import Any

from baton_core.errors import StartupError
from baton_core.text_files import decode_text

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A JSON object. A file that is not required may be absent."""
    try:
        content = json.loads(decode_text(path.read_bytes(), path))
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path} is missing") from None
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_model_config(folder: Path) -> dict[str, Any]:
    """config.json. A multimodal model's `text_config` supplies the keys that it does not state."""
    path = folder / "config.json"
    config = read_json(path)
    text_config = config.get("text_config") or {}
    if not isinstance(text_config, dict):
        raise StartupError(f"{path} is not supported: text_config must be an object")
    return config | {key: value for key, value in text_config.items() if config.get(key) is None}


def named_weight_files(folder: Path) -> list[str]:
    """Those that config.json or an index names. Without either, there are none."""
    if chosen := read_json(folder / "config.json").get("transformers_weights"):
        chosen = str(chosen)
        if chosen.endswith(".json") and (folder / chosen).exists():
            return _shards(folder / chosen)
        return [chosen]
    if not (folder / INDEX).exists():
        return []
    shards = _shards(folder / INDEX)
    # Saving a model whole into its old folder leaves a stale index, which transformers passes over.
    is_stale = SINGLE_FILE not in shards and (folder / SINGLE_FILE).exists()
    return [SINGLE_FILE] if is_stale else shards


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} has no weight_map")
    return sorted(set(map(str, weight_map.values())))
