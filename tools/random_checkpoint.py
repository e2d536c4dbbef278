"""Write a DeepSeek-V3.2 checkpoint with seeded random weights, in the published tensor layout.

    python -m tools.random_checkpoint mini DIR   0.9B parameters at the real widths, for speed
    python -m tools.random_checkpoint tiny DIR   13M parameters and index_topk 24, for parity

What it generates is noise. The tokenizer is SmolLM2's.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from tools.smollm2 import SMOLLM2

COMMON: dict[str, Any] = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
    "vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16",
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False,
    "tie_word_embeddings": False, "max_position_embeddings": 163840, "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                     "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_shared_experts": 1,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
}  # fmt: skip
SIZES: dict[str, dict[str, Any]] = {
    "mini": {
        "num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 5120,
        "num_attention_heads": 32, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
        "n_routed_experts": 64, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "moe_intermediate_size": 512, "num_nextn_predict_layers": 0,
    },
    "tiny": {
        "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 128,
        "num_attention_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 128,
        "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
        "index_n_heads": 32, "index_head_dim": 32, "index_topk": 24,
        "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2,
        "moe_intermediate_size": 32,
    },
}  # fmt: skip
FP8_CONFIG = {
    "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
    "weight_block_size": [128, 128], "scale_fmt": "ue8m0",
}  # fmt: skip
# DeepSeek-V3.2 as it is published: 685B parameters, too many to write.
PUBLISHED: dict[str, Any] = COMMON | {
    "vocab_size": 129280, "bos_token_id": 0, "eos_token_id": 1, "quantization_config": FP8_CONFIG,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "hidden_size": 7168,
    "intermediate_size": 18432, "num_attention_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "moe_intermediate_size": 2048,
}  # fmt: skip
_NEVER_FP8 = ("embed_tokens", "lm_head", "shared_head.head", "mlp.gate", "weights_proj", "eh_proj")


class _Weights:
    """Scaled by fan-in, with norms and biases far enough from 1 and 0 to matter."""

    def __init__(self, config: dict[str, Any], seed: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._config = config
        self._hidden = config["hidden_size"]
        self._generator = torch.Generator().manual_seed(seed)
        self._draw("model.embed_tokens.weight", config["vocab_size"], self._hidden, std=1)
        self._norm("model.norm", self._hidden)
        self._linear("lm_head", config["vocab_size"], self._hidden, gain=2)
        for index in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
            layer = f"model.layers.{index}"
            self._norm(f"{layer}.input_layernorm", self._hidden)
            self._norm(f"{layer}.post_attention_layernorm", self._hidden)
            self._attention(f"{layer}.self_attn")
            if "index_topk" in config:
                self._indexer(f"{layer}.self_attn.indexer")
            if index < config["first_k_dense_replace"]:
                self._mlp(f"{layer}.mlp", config["intermediate_size"])
            else:
                self._experts(f"{layer}.mlp")
            if index >= config["num_hidden_layers"]:
                self._draft_extras(layer)

    def _attention(self, name: str) -> None:
        c = self._config
        heads = c["num_attention_heads"]
        q_rank = c["q_lora_rank"]
        kv_rank = c["kv_lora_rank"]
        nope = c["qk_nope_head_dim"]
        rope = c["qk_rope_head_dim"]
        value = c["v_head_dim"]
        self._linear(f"{name}.q_a_proj", q_rank, self._hidden)
        self._norm(f"{name}.q_a_layernorm", q_rank)
        self._linear(f"{name}.q_b_proj", heads * (nope + rope), q_rank)
        self._linear(f"{name}.kv_a_proj_with_mqa", kv_rank + rope, self._hidden)
        self._norm(f"{name}.kv_a_layernorm", kv_rank)
        self._linear(f"{name}.kv_b_proj", heads * (nope + value), kv_rank)
        self._linear(f"{name}.o_proj", self._hidden, heads * value)

    def _indexer(self, name: str) -> None:
        heads = self._config["index_n_heads"]
        width = self._config["index_head_dim"]
        self._linear(f"{name}.wq_b", heads * width, self._config["q_lora_rank"])
        self._linear(f"{name}.wk", width, self._hidden)
        self._linear(f"{name}.weights_proj", heads, self._hidden)
        self._norm(f"{name}.k_norm", width)
        self._draw(f"{name}.k_norm.bias", width, std=0.1)

    def _experts(self, name: str) -> None:
        count = self._config["n_routed_experts"]
        width = self._config["moe_intermediate_size"]
        self._linear(f"{name}.gate", count, self._hidden)
        # Selection scores are mostly negative, so masking other groups with 0 instead of −∞ shows.
        bias = f"{name}.gate.e_score_correction_bias"
        self._draw(bias, count, std=0.1, mean=-0.7, dtype=torch.float32)
        self._mlp(f"{name}.shared_experts", width * self._config["n_shared_experts"])
        for expert in range(count):
            self._mlp(f"{name}.experts.{expert}", width)

    def _draft_extras(self, layer: str) -> None:
        for name in ("enorm", "hnorm", "shared_head.norm"):
            self._norm(f"{layer}.{name}", self._hidden)
        self._linear(f"{layer}.eh_proj", self._hidden, 2 * self._hidden)
        for copy, original in {
            "embed_tokens": "model.embed_tokens",
            "shared_head.head": "lm_head",
        }.items():
            self.tensors[f"{layer}.{copy}.weight"] = self.tensors[f"{original}.weight"].clone()

    def _mlp(self, name: str, width: int) -> None:
        self._linear(f"{name}.gate_proj", width, self._hidden)
        self._linear(f"{name}.up_proj", width, self._hidden)
        self._linear(f"{name}.down_proj", self._hidden, width)

    def _linear(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self._draw(f"{name}.weight", rows, columns, std=gain * columns**-0.5)

    def _norm(self, name: str, width: int) -> None:
        self._draw(f"{name}.weight", width, std=0.1, mean=1)

    def _draw(
        self,
        name: str,
        *shape: int,
        std: float,
        mean: float = 0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.tensors[name] = (torch.randn(shape, generator=self._generator) * std + mean).to(dtype)


def quantised(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The matrices that DeepSeek publishes in FP8, with a power-of-two scale per 128×128 block."""
    out = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and not name.removesuffix(".weight").endswith(_NEVER_FP8):
            rows, columns = weight.shape
            padded = pad(weight.float().abs(), (0, -columns % 128, 0, -rows % 128))
            amax = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3))
            scales = (amax / 448).log2().ceil().exp2()
            out[name] = (weight / spread(scales, weight)).to(torch.float8_e4m3fn)
            out[f"{name}_scale_inv"] = scales
    return out


def spread(scales: Tensor, weight: Tensor) -> Tensor:
    """The scale of each element of the weight."""
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[
        : len(weight), : weight.shape[1]
    ]


def write(folder: Path, config: dict[str, Any], seed: int = 0) -> Path:
    """Weights and config.json. They are FP8 if the config has a `quantization_config`."""
    tensors = _Weights(config, seed).tensors
    if "quantization_config" in config:
        tensors = quantised(tensors)
    write_config(folder, config)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    config = config | {"num_key_value_heads": config["num_attention_heads"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def add_tokenizer(folder: Path) -> Path:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM2, name), folder / name)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp8", action="store_true", help="block-scaled FP8 weights")
    args = parser.parse_args()
    config = COMMON | SIZES[args.size] | ({"quantization_config": FP8_CONFIG} if args.fp8 else {})
    print(add_tokenizer(write(args.folder, config, args.seed)))


if __name__ == "__main__":
    main()
