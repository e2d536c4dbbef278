"""A two-layer Llama with a SentencePiece vocabulary, in forms that are really published."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = (
    "<|im_start|>system\nTools: {% for t in tools %}{{ t | tojson }}{% endfor %}\nAnswer with "
    '<tool_call>{"name": N, "arguments": A}</tool_call><|im_end|>\n' + CHATML
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "user", "assistant"]
_SIZES = {
    "vocab_size": 384, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256,
    "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    kept = {key: value for key, value in content.items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def edit_config(folder, without=(), **changes):
    edit_json(folder / "config.json", without, **changes)


def edit_tokenizer_config(folder, without=(), **changes):
    edit_json(folder / "tokenizer_config.json", without, **changes)


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()  # the tensors are views of it
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_base(folder):
    """As transformers 5 saves it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**_SIZES)).save_pretrained(folder)
    _sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit_tokenizer_config(
        folder, tokenizer_class="PreTrainedTokenizerFast", chat_template=CHATML, **named
    )
    return folder


def _sentencepiece_tokenizer():
    pieces = [*SPECIAL, *(f"<0x{b:02X}>" for b in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    beginnings = ("▁" + word[:end] for word in _WORDS for end in range(1, len(word) + 1))
    merged = list(dict.fromkeys(beginnings))
    vocabulary = {piece: token for token, piece in enumerate(pieces + merged)}
    merges = [(piece[:-1], piece[-1]) for piece in merged]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in SPECIAL])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def eos_in_tokenizer_only(folder):
    edit_tokenizer_config(folder, eos_token="<|im_end|>")
    (folder / "generation_config.json").unlink()


def tied_flag_with_own_head(folder):
    """A fine-tune trained the head, and config.json still says that it is tied."""
    edit_config(folder, tie_word_embeddings=True)


def tied_only_head_saved(folder):
    """safetensors' `save_model` keeps one name of a shared tensor, and that can be the head's."""
    edit_config(folder, tie_word_embeddings=True)
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))


def rope_linear(folder):
    edit_config(folder, ["rope_parameters"], rope_scaling={"type": "linear", "factor": 4.0})


def rope_dynamic(folder):
    edit_config(folder, ["rope_parameters"], rope_scaling={"type": "dynamic", "factor": 2.0})


def rope_scaling_added_to_v5_config(folder):
    """The usual advice, to add `rope_scaling`, applied to a config that transformers 5 wrote."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_config(folder, rope_scaling=yarn, max_position_embeddings=1024)


def named_templates(folder):
    named = {"default": CHATML, "tool_use": TOOL_TEMPLATE}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    edit_tokenizer_config(folder, chat_template=listed)
