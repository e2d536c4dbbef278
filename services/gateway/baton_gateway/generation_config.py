"""What a checkpoint's generation_config.json says of sampling."""

from pathlib import Path
from typing import Any

from baton_core.checkpoint import read_json
from baton_core.errors import RequestError, StartupError
from baton_core.generation import Sampling

_APPLIED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# transformers' `generate` applies these, and SGLang does not. Each has a value that does nothing.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


class GenerationConfig:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        path = folder / "generation_config.json"
        stated = read_json(path, required=False)
        self.sampling: dict[str, Any] = {
            name: stated[name] for name in _APPLIED if stated.get(name) is not None
        }
        self.not_applied = [
            name
            for name, neutral in _NOT_APPLIED.items()
            if stated.get(name) not in (None, neutral)
        ]
        for name, value in self.sampling.items():
            if not isinstance(value, int | float):
                raise StartupError(f"{path}: {name} must be a number, not {value!r}")
        if "top_k" in self.sampling:
            self.sampling["top_k"] = max(int(self.sampling["top_k"]), 0)  # -1 is vLLM's "off"
        try:
            Sampling(**self.sampling).check(vocab_size)
        except RequestError as error:
            raise StartupError(f"{path}: {error}") from None
