"""Small random checkpoints of every architecture, written once for the whole run."""

import random
import shutil
from pathlib import Path

import pytest

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECALL = Path(__file__).parents[1] / "data" / "recall-v32"

VOCAB = 509  # a prime, so that no width divides it
TOPK = 24
WINDOW = 22  # no multiple of a page

# Unlike "tiny" in every size. Several are no multiple of 128, so FP8 has partial blocks.
OTHER_SHAPE = {
    "num_hidden_layers": 4, "first_k_dense_replace": 2, "hidden_size": 160,
    "intermediate_size": 200, "num_attention_heads": 8, "q_lora_rank": 48, "kv_lora_rank": 136,
    "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 40, "index_n_heads": 48,
    "index_head_dim": 16, "index_topk": 13, "n_routed_experts": 24, "num_experts_per_tok": 5,
    "n_group": 6, "topk_group": 3, "moe_intermediate_size": 24, "n_shared_experts": 2,
    "routed_scaling_factor": 1.7, "rope_theta": 50000,
}  # fmt: skip
_DENSE = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 2048,
    "initializer_range": 0.15,
}  # fmt: skip


def random_prompt(length, seed=0, vocab=VOCAB):
    return random.Random(f"{length}/{seed}").choices(range(3, vocab), k=length)


def write_v32(folder, seed=0, without=(), **changes):
    from tools.random_checkpoint import COMMON, SIZES, write

    config = COMMON | SIZES["tiny"] | {"vocab_size": VOCAB} | changes
    return write(folder, {key: config[key] for key in config if key not in without}, seed)


def write_with_transformers(folder, model_type, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_DENSE | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def add_byte_tokenizer(folder):
    """One of single bytes, which is enough for a grammar."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = ["<s>", "</s>", "<pad>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def v32(tmp_path_factory):
    return write_v32(tmp_path_factory.mktemp("v32"))


@pytest.fixture(scope="session")
def v32_with_bytes(v32, tmp_path_factory):
    folder = tmp_path_factory.mktemp("v32_with_bytes") / "model"
    return add_byte_tokenizer(shutil.copytree(v32, folder))


@pytest.fixture(scope="session")
def other_v32(tmp_path_factory):
    return write_v32(tmp_path_factory.mktemp("other_v32"), **OTHER_SHAPE)


@pytest.fixture(scope="session")
def fp8_v32(tmp_path_factory):
    from tools.random_checkpoint import FP8_CONFIG

    folder = tmp_path_factory.mktemp("fp8_v32")
    return write_v32(folder, **OTHER_SHAPE, quantization_config=FP8_CONFIG)


@pytest.fixture(scope="session")
def v3(tmp_path_factory):
    return write_v32(
        tmp_path_factory.mktemp("v3"),
        without=["index_topk", "index_n_heads", "index_head_dim"],
        architectures=["DeepseekV3ForCausalLM"],
        model_type="deepseek_v3",
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_with_transformers(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return write_with_transformers(folder, "mistral", sliding_window=WINDOW)


@pytest.fixture(scope="session")
def ministral(tmp_path_factory):
    """Two cache groups, since only some of its layers have the window."""
    return write_with_transformers(
        tmp_path_factory.mktemp("ministral"),
        "ministral",
        sliding_window=WINDOW,
        head_dim=8,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    )


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return write_with_transformers(
        tmp_path_factory.mktemp("granite"),
        "granitemoe",
        num_local_experts=8,
        num_experts_per_tok=3,
        tie_word_embeddings=True,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=1.5,
    )


@pytest.fixture(scope="session")
def base_checkpoint(tmp_path_factory):
    from tests.support.odd_checkpoints import write_base

    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def odd(base_checkpoint, tmp_path):
    """A copy of the base, for a test to edit."""
    return shutil.copytree(base_checkpoint, tmp_path / "odd")


@pytest.fixture(scope="session")
def served_v32(tmp_path_factory):
    """With SmolLM2's tokenizer and vocabulary, which a gateway needs."""
    from tools.random_checkpoint import add_tokenizer

    return add_tokenizer(write_v32(tmp_path_factory.mktemp("served_v32"), vocab_size=49152))
