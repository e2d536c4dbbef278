"""Refuses weights in a format that is declared anywhere but in `quantization_config`."""

from pathlib import Path
from typing import Any

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError

_SERVED = "Baton reads unquantised weights, and FP8 in blocks of 128 × 128"
_CONFIG_KEYS = ("compression_config", "quantization")  # compressed-tensors' older key, and MLX's
_FILES = ("quantize_config.json", "quant_config.json")  # GPTQ's and AWQ's


def refuse_other_formats(folder: Path, config: dict[str, Any]) -> None:
    for key in _CONFIG_KEYS:
        if config.get(key):
            raise StartupError(f"{folder / 'config.json'} declares {key}; {_SERVED}")
    for path in (folder / name for name in _FILES):
        if path.exists() and not config.get("quantization_config"):
            raise StartupError(f"{path} declares quantised weights; {_SERVED}")

    path = folder / "hf_quant_config.json"  # NVIDIA ModelOpt's
    declared = read_json(path, required=False)
    nested = declared.get("quantization")
    if algorithm := (nested if isinstance(nested, dict) else declared).get("quant_algo"):
        raise StartupError(f"{path} declares {algorithm} quantisation; {_SERVED}")

    if (path := folder / "adapter_config.json").exists():
        raise StartupError(f"{path} declares a PEFT adapter; merge it, and remove that file")
