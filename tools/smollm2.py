"""The smallest real model that the tests and benchmarks use."""

from pathlib import Path

from huggingface_hub import hf_hub_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_JSON_FILES = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config")


def smollm2_folder() -> str:
    """Fetched file by file, as transformers does, since some mirrors cannot list its files."""
    for name in _JSON_FILES:
        hf_hub_download(SMOLLM2, f"{name}.json")
    return str(Path(hf_hub_download(SMOLLM2, "model.safetensors")).parent)
