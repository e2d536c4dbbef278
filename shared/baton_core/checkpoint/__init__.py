"""A model's folder: finding it, and reading the small files that gateway and workers both need."""

from baton_core.checkpoint.architectures import read_served_config
from baton_core.checkpoint.files import read_json, read_model_config
from baton_core.checkpoint.hub import locate
from baton_core.checkpoint.tokenizer import eos_tokens

__all__ = ["eos_tokens", "locate", "read_json", "read_model_config", "read_served_config"]
