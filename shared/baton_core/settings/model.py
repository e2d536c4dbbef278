"""Which checkpoint is served, and how it is loaded."""

from pathlib import Path
from typing import Literal

from baton_core.settings.fields import Count, Section, setting

Quantization = Literal["int4", "int8"]


class ModelSettings(Section):
    model_path: str = setting("", "A hub name or a folder of safetensors.", "--model")
    served_model_name: str | None = setting(None, "The name in the API. Default: the model path.")
    dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "Precision of weights and caches; auto is bfloat16."
    )
    quantization: Quantization | None = setting(
        None, "Round the weights to integers while loading. Default: the checkpoint's precision."
    )
    quantization_cache_dir: Path | None = setting(
        None, "Where rounded weights are kept for later starts. Default: ~/.cache/baton/quantized."
    )
    context_length: Count | None = setting(
        None, "Most tokens in a request. Default: the model's limit, or what the cache holds."
    )
    trust_remote_code: bool = setting(False, "No effect: code in a checkpoint never runs.")
    model_loader_extra_config: str | None = setting(
        None, "JSON as in SGLang. Its num_threads is how many threads of a rank read the weights."
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path
