"""Kimi's tiktoken.model gives the tokens that the tiktoken library gives."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from baton_core.errors import StartupError
from baton_decode.grammars.constraint import Grammars
from tests.gateway.prompting import load
from tests.support.odd_checkpoints import edit_config

# As Kimi's tokenizer class gives it to tiktoken.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = (
    *(
        "the",
        "HTTPServer",
        "camelCase",
        "I'LL",
        "don't",
        "größe",
        "e\u0301",
        "привет",
        "こんにちは",
    ),
    *(
        "你好世界",
        "中文English",
        "12345",
        "3.14",
        "🙂",
        "a/b//",
        "();",
        " ",
        "   ",
        "\n",
        "\r\n",
        "\t",
    ),
)
BYTES = {bytes([byte]): byte for byte in range(256)}


def as_kimi(folder, ranks, newline="\n"):
    (folder / "tokenizer.json").unlink()
    lines = (f"{b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines), newline=newline)
    named = {len(ranks): "[BOS]", len(ranks) + 2: "<|im_end|>"}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            i: {"content": text, "special": True} for i, text in named.items()
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    edit_config(folder, vocab_size=len(ranks) + 256)
    return folder


@pytest.fixture(scope="module")
def real_ranks(public_data):
    """DeepSeek's vocabulary, which was also made by merging bytes, in the order of its merges."""
    model = json.loads((public_data / "deepseek-v4" / "tokenizer.json").read_bytes())["model"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    merged = (bytes(byte_of[c] for c in "".join(pair) if c != " ") for pair in model["merges"])
    return {token: rank for rank, token in enumerate(dict.fromkeys([*BYTES, *merged]))}


def test_texts_get_tiktokens_tokens_and_come_back_whole(odd, real_ranks):
    tokenizer = load(as_kimi(odd, real_ranks)).tokenizer
    oracle = tiktoken.Encoding(
        "kimi", pat_str=PATTERN, mergeable_ranks=real_ranks, special_tokens={}
    )
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(PIECES, k=12))
        assert tokenizer.encode(text) == oracle.encode(text), text
        assert tokenizer.decode(oracle.encode(text)) == text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_control_tokens_follow_the_ranks_for_the_gateway_and_for_grammars(odd, newline):
    model = load(as_kimi(odd, BYTES | {b"hi": 256}, newline))
    assert model.tokenizer.encode("[BOS]hi<|im_end|>") == [257, 256, 259]
    assert 259 in model.eos_tokens
    grammars = Grammars(odd, model.vocab_size, model.eos_tokens)
    assert grammars.tokenizer.tokenize_str("hi") == [256]


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [(BYTES | {b"hi": 300}, "no gap"), ({b"a": 0}, "no token for the byte 0x00")],
)
def test_a_damaged_file_is_refused(odd, ranks, cause):
    with pytest.raises(StartupError, match=cause):
        load(as_kimi(odd, ranks))
