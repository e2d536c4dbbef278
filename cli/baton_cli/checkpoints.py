"""What the command line needs to know of a checkpoint, without the engine and its torch."""

from pathlib import Path

from baton_core.checkpoint import locate, read_json, read_model_config

_QUANTISERS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def model_folder(model: str) -> Path:
    """`baton plan` also takes the path of a config.json."""
    path = Path(model).expanduser()
    return path.parent if path.name == "config.json" else locate(model, weights=False)


def declared_quantization(folder: Path) -> str | None:
    """The `quant_method` that the workers will find."""
    config = read_model_config(folder)
    declared = config.get("quantization_config") or config.get("compression_config")
    if _is_modelopt(read_json(folder / "hf_quant_config.json", required=False)):
        return "modelopt"
    if isinstance(declared, dict):
        return "modelopt" if _is_modelopt(declared) else declared.get("quant_method")
    return next(
        (kind for name, kind in _QUANTISERS_FILES.items() if (folder / name).exists()), None
    )


def _is_modelopt(declared: dict[str, object]) -> bool:
    nested = declared.get("quantization")
    return bool((nested if isinstance(nested, dict) else declared).get("quant_algo"))
