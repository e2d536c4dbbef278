"""Random checkpoints of DeepSeek-V4, in its published layout."""

import json
import shutil

from tests.support.checkpoints import VOCAB
from tools.random_v4 import COMMON, FP4, SIZES, write

# Eight ranks divide the groups of heads and the experts of both.
TINY = COMMON | SIZES["tiny"] | {"vocab_size": VOCAB, "num_attention_heads": 16, "o_groups": 8}
# Unlike it in nearly every size, and with the real window. FP8 has partial blocks.
OTHER = TINY | FP4 | {
    "num_hidden_layers": 4, "compress_ratios": [128, 4, 4, 128, 0], "hidden_size": 160,
    "num_attention_heads": 8, "q_lora_rank": 48, "o_lora_rank": 24, "head_dim": 160,
    "qk_rope_head_dim": 16, "sliding_window": 128, "index_n_heads": 48, "index_head_dim": 32,
    "index_topk": 13, "hc_mult": 3, "hc_sinkhorn_iters": 2, "n_routed_experts": 16,
    "num_experts_per_tok": 5, "moe_intermediate_size": 64, "num_hash_layers": 2,
    "routed_scaling_factor": 2.5, "rope_theta": 500, "compress_rope_theta": 4000,
}  # fmt: skip


def with_widened_twin(folder):
    """A quantised checkpoint, and one that holds the same values in bf16."""
    twin = shutil.copytree(folder, folder.parent / "twin")
    return folder, write(twin, json.loads((folder / "config.json").read_text()), widened=True)
