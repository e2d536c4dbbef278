"""Write a DeepSeek-V4 checkpoint with seeded random weights, in the published tensor layout.

    python -m tools.random_v4 mini DIR   0.9B parameters at the real attention widths, for speed
    python -m tools.random_v4 tiny DIR   7M parameters and index_topk 6, for parity

What it generates is noise. The tokenizer is SmolLM2's.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from tools.random_checkpoint import FP8_CONFIG, add_tokenizer, spread

COMMON: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
    "vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16",
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False,
    "tie_word_embeddings": False, "max_position_embeddings": 1048576, "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536,
                     "beta_fast": 32, "beta_slow": 1},
    "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "o_lora_rank": 1024,
    "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
    "n_shared_experts": 1, "num_experts_per_tok": 6, "num_hash_layers": 3, "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 1.5, "num_nextn_predict_layers": 1,
}  # fmt: skip
SIZES: dict[str, dict[str, Any]] = {
    "mini": {
        "num_hidden_layers": 4, "compress_ratios": [128, 4, 128, 4], "hidden_size": 2048,
        "num_attention_heads": 32, "o_groups": 4, "q_lora_rank": 1024, "index_topk": 512,
        "n_routed_experts": 40, "moe_intermediate_size": 512, "num_hash_layers": 1,
        "num_nextn_predict_layers": 0, "max_position_embeddings": 131072,
        "rope_scaling": COMMON["rope_scaling"] | {"original_max_position_embeddings": 8192},
    },
    # The clamp, both epsilons and YaRN are all strong enough here to move an answer.
    "tiny": {
        "num_hidden_layers": 3, "compress_ratios": [0, 128, 4, 0], "hidden_size": 64,
        "num_attention_heads": 8, "o_groups": 4, "q_lora_rank": 32, "o_lora_rank": 16,
        "head_dim": 48, "qk_rope_head_dim": 8, "sliding_window": 22,
        "index_n_heads": 32, "index_head_dim": 16, "index_topk": 6,
        "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
        "num_hash_layers": 1, "swiglu_limit": 1.0, "hc_eps": 0.01, "rms_norm_eps": 0.001,
        "max_position_embeddings": 4096,
        "rope_scaling": COMMON["rope_scaling"] | {"original_max_position_embeddings": 256},
    },
}  # fmt: skip
# The instruct checkpoints have FP4 experts and E8M0 scales. The Base ones have FP8 and float32.
FP4: dict[str, Any] = {"quantization_config": FP8_CONFIG, "expert_dtype": "fp4"}
FP8: dict[str, Any] = {"quantization_config": FP8_CONFIG, "expert_dtype": "fp8"}
# As they are published, which is too large to write.
FLASH: dict[str, Any] = COMMON | FP4 | {
    "vocab_size": 129280, "bos_token_id": 0, "eos_token_id": 1,
    "num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "hidden_size": 4096,
    "num_attention_heads": 64, "o_groups": 8, "q_lora_rank": 1024, "index_topk": 512,
    "n_routed_experts": 256, "moe_intermediate_size": 2048,
}  # fmt: skip
PRO: dict[str, Any] = FLASH | {
    "num_hidden_layers": 61, "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "hidden_size": 7168, "num_attention_heads": 128, "o_groups": 16, "q_lora_rank": 1536,
    "index_topk": 1024, "n_routed_experts": 384, "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}  # fmt: skip

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class _Weights:
    """Scaled by fan-in, with norms, biases and sinks far enough from 1 and 0 to matter."""

    def __init__(self, config: dict[str, Any], seed: int, *, widened: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._config = config
        self._hidden = config["hidden_size"]
        self._is_widened = widened
        self._generator = torch.Generator().manual_seed(seed)
        self.tensors["embed.weight"] = self._draw(config["vocab_size"], self._hidden).bfloat16()
        self._plain("head", config["vocab_size"], self._hidden, gain=2)
        self._head("")
        for index in range(config["num_hidden_layers"]):
            is_hashed = index < config["num_hash_layers"]
            self._block(f"layers.{index}", config["compress_ratios"][index], is_hashed=is_hashed)
        if config["num_nextn_predict_layers"]:
            self._draft_layer("mtp.0")

    def _draft_layer(self, name: str) -> None:
        for kind in "eh":
            self._norm(f"{name}.{kind}norm", self._hidden)
            self._fp8(f"{name}.{kind}_proj", self._hidden, self._hidden)
        self._block(name, ratio=0, is_hashed=False)
        self._head(f"{name}.")

    def _head(self, prefix: str) -> None:
        self._connection(f"{prefix}hc_head", self._config["hc_mult"], parts=1)
        self._norm(f"{prefix}norm", self._hidden)

    def _block(self, name: str, ratio: int, *, is_hashed: bool) -> None:
        streams = self._config["hc_mult"]
        for sublayer in ("attn", "ffn"):
            self._connection(f"{name}.hc_{sublayer}", streams * (2 + streams), parts=3)
            self._norm(f"{name}.{sublayer}_norm", self._hidden)
        self._attention(f"{name}.attn", ratio)
        self._experts(f"{name}.ffn", is_hashed=is_hashed)

    def _connection(self, name: str, rows: int, parts: int) -> None:
        inputs = self._config["hc_mult"] * self._hidden
        self.tensors[f"{name}_fn"] = self._draw(rows, inputs) * inputs**-0.5
        self.tensors[f"{name}_base"] = self._draw(rows) * 0.5
        self.tensors[f"{name}_scale"] = self._draw(parts) * 0.2 + 0.7

    def _attention(self, name: str, ratio: int) -> None:
        c = self._config
        heads = c["num_attention_heads"]
        width = c["head_dim"]
        q_rank = c["q_lora_rank"]
        o_rank = c["o_groups"] * c["o_lora_rank"]
        self._fp8(f"{name}.wq_a", q_rank, self._hidden)
        self._norm(f"{name}.q_norm", q_rank)
        self._fp8(f"{name}.wq_b", heads * width, q_rank)
        self._fp8(f"{name}.wkv", width, self._hidden)
        self._norm(f"{name}.kv_norm", width)
        self._fp8(f"{name}.wo_a", o_rank, heads * width // c["o_groups"])
        self._fp8(f"{name}.wo_b", self._hidden, o_rank)
        self.tensors[f"{name}.attn_sink"] = self._draw(heads) + 1
        if ratio:
            self._compressor(f"{name}.compressor", ratio, width)
        if ratio == 4:
            self._compressor(f"{name}.indexer.compressor", ratio, c["index_head_dim"])
            self._fp8(f"{name}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], q_rank)
            self._plain(f"{name}.indexer.weights_proj", c["index_n_heads"], self._hidden)

    def _compressor(self, name: str, ratio: int, width: int) -> None:
        projected = 2 * width if ratio == 4 else width
        self._plain(f"{name}.wkv", projected, self._hidden)
        self._plain(f"{name}.wgate", projected, self._hidden)
        self._norm(f"{name}.norm", width)
        self.tensors[f"{name}.ape"] = self._draw(ratio, projected)

    def _experts(self, name: str, *, is_hashed: bool) -> None:
        c = self._config
        count = c["n_routed_experts"]
        width = c["moe_intermediate_size"]
        self._plain(f"{name}.gate", count, self._hidden)
        if is_hashed:
            choices = self._draw(c["vocab_size"], count).topk(c["num_experts_per_tok"])
            self.tensors[f"{name}.gate.tid2eid"] = choices.indices
        else:
            self.tensors[f"{name}.gate.bias"] = self._draw(count) * 0.1
        shapes = {
            "w1": (width, self._hidden),
            "w3": (width, self._hidden),
            "w2": (self._hidden, width),
        }
        routed = self._fp4 if c.get("expert_dtype") == "fp4" else self._fp8
        for matrix, shape in shapes.items():
            self._fp8(f"{name}.shared_experts.{matrix}", *shape)
            for expert in range(count):
                routed(f"{name}.experts.{expert}.{matrix}", *shape)

    def _norm(self, name: str, width: int) -> None:
        self.tensors[f"{name}.weight"] = (self._draw(width) * 0.1 + 1).bfloat16()

    def _plain(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        weight = self._draw(rows, columns) * (gain * columns**-0.5)
        self.tensors[f"{name}.weight"] = weight.bfloat16()

    def _fp8(self, name: str, rows: int, columns: int) -> None:
        """With a power-of-two scale for each block of 128 × 128, if the checkpoint is quantised."""
        if "quantization_config" not in self._config:
            self._plain(name, rows, columns)
            return
        weight = self._draw(rows, columns) * columns**-0.5
        padded = pad(weight.abs(), (0, -columns % 128, 0, -rows % 128))
        largest = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3))
        # Spare powers of two, or every block would have the same scale.
        spare = torch.randint(3, largest.shape, generator=self._generator)
        scales = ((largest / 448).log2().ceil() + spare).exp2()
        codes = (weight / spread(scales, weight)).to(torch.float8_e4m3fn)
        self._store(name, codes, scales, codes.float() * spread(scales, weight))

    def _fp4(self, name: str, rows: int, columns: int) -> None:
        """With a power-of-two scale for every 32 columns."""
        groups = self._draw(rows, columns // 32, 32) * columns**-0.5
        scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
        sizes = torch.bucketize(groups.abs() / scales, (_E2M1[:-1] + _E2M1[1:]) / 2)
        nibbles = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
        codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int8)
        self._store(
            name, codes, scales[:, :, 0], (_E2M1[sizes] * groups.sign() * scales).flatten(1)
        )

    def _store(self, name: str, codes: Tensor, scales: Tensor, values: Tensor) -> None:
        if self._is_widened:
            self.tensors[f"{name}.weight"] = values.bfloat16()  # which holds them exactly
            return
        has_byte_scales = self._config["expert_dtype"] == "fp4"
        self.tensors[f"{name}.weight"] = codes
        self.tensors[f"{name}.scale"] = scales.to(
            torch.float8_e8m0fnu if has_byte_scales else torch.float32
        )

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)


def write(folder: Path, config: dict[str, Any], seed: int = 0, *, widened: bool = False) -> Path:
    """Weights and config.json. `widened` gives a quantised checkpoint's twin, all in bf16."""
    tensors = _Weights(config, seed, widened=widened).tensors
    if widened:
        config = {key: value for key, value in config.items() if key not in FP4}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    formats = {"bf16": {}, "fp8": FP8, "fp4": FP4}
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", choices=formats, default="bf16")
    args = parser.parse_args()
    config = COMMON | SIZES[args.size] | formats[args.weights]
    print(add_tokenizer(write(args.folder, config, args.seed)))


if __name__ == "__main__":
    main()
