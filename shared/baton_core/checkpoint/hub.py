"""From a path or a hub name to a folder."""

import logging
from pathlib import Path

from baton_core.checkpoint.files import named_weight_files
from baton_core.errors import StartupError

log = logging.getLogger(__name__)

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
# A cache that release 0.1.0 filled lacks these, and must still serve without the hub.
_RARE_FILES = [
    "adapter_config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    "tiktoken.model",
    "*.safetensors.index.json",
]
_UNLISTED_WEIGHTS = ["model*.safetensors", "gptq_model*.safetensors"]  # the second is AutoGPTQ's


def locate(model: str, *, weights: bool) -> Path:
    """The folder of `model`, a path or a hub name. Weights are downloaded only when asked for."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"the model folder {model} does not exist")
    try:
        return _download(model, weights=weights)
    except StartupError:
        raise
    except Exception as error:  # the hub client raises its own, httpx's and the OS's
        # The later lines hold the advice, such as where to ask for access.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and the hub did not supply it: {cause}"
        ) from None


def _download(model: str, *, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    def fetch(patterns: list[str], commit: str | None = None) -> Path:
        return Path(snapshot_download(model, revision=commit, allow_patterns=patterns))

    try:
        folder = fetch(_SMALL_FILES + _RARE_FILES)
    except FileNotFoundError as error:
        if not hasattr(error, "snapshot_path"):  # which only a partly cached model has
            raise
        folder = fetch(_SMALL_FILES)
        log.warning("%s is served from the hub's cache alone: %s", model, error)
    if weights:
        return fetch(named_weight_files(folder) or _UNLISTED_WEIGHTS, commit=folder.name)
    return folder
