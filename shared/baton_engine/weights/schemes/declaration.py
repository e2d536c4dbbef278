"""Finds a checkpoint's quantisation scheme, in whichever file its quantiser wrote it."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_engine.weights.refusals import unsupported
from baton_engine.weights.schemes import AnyScheme, Scheme

_SCHEMES: TypeAdapter[Scheme] = TypeAdapter(AnyScheme)
_CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is an older one
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme | None:
    """`config` is the content of config.json. Raises `StartupError` for an unsupported variant."""
    path = folder / "hf_quant_config.json"
    own = read_json(path, required=False)
    if _is_modelopt(own):  # which may have left the config.json of the model that it started from
        return _validate(path, [], own | {"quant_method": "modelopt"})

    if key := next(filter(config.get, _CONFIG_KEYS), None):
        path = folder / "config.json"
        if not isinstance(config[key], dict):
            raise StartupError(f"{path} is not supported: {key} must be an object")
        return _validate(path, [key], _completed(config[key], folder, config))

    for name, method in _OWN_FILES.items():
        if (path := folder / name).exists():
            return _validate(path, [], {"quant_method": method} | read_json(path))
    return None


def _completed(declared: dict[str, Any], folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """With the keys that some quantisers write elsewhere."""
    if _is_modelopt(declared):
        return declared | {"quant_method": "modelopt"}
    if declared.get("quant_method") == "gptq":
        return read_json(folder / "quantize_config.json", required=False) | declared
    return {"expert_dtype": config.get("expert_dtype")} | declared


def _is_modelopt(declared: dict[str, Any]) -> bool:
    nested = declared.get("quantization")
    return bool((nested if isinstance(nested, dict) else declared).get("quant_algo"))


def _validate(path: Path, keys: list[str], declared: dict[str, Any]) -> Scheme:
    try:
        return _SCHEMES.validate_python(declared)
    except ValidationError as error:
        within = error.errors()[0]["loc"][1:]  # it begins with the method
        where = ".".join(map(str, (*keys, *within))) or str(declared["quant_method"])
        raise unsupported(path, where, error) from None
