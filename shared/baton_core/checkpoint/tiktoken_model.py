"""Kimi's tiktoken.model, as the tokenizer.json that gives the same tokens."""

from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton_core.errors import StartupError
from baton_core.text_files import read_text

FILE = "tiktoken.model"

# The file holds only the ranks. The rest is fixed by this class, whose code Baton does not run.
_TOKENIZER_CLASS = "TikTokenTokenizer"
_CONTROL_TOKENS = 256  # their ids follow the ranks
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": "|".join(_WORDS)},
    "behavior": "Isolated",
    "invert": False,
}
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
# A byte-level vocabulary spells each byte that is not printable as a character from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def read_definition(path: Path, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    if tokenizer_config.get("tokenizer_class") != _TOKENIZER_CLASS:
        raise StartupError(
            f"{path} does not say how to split a text into words. Baton knows that for Kimi, whose "
            f"tokenizer_config.json has the tokenizer_class {_TOKENIZER_CLASS}; any other model "
            "needs a tokenizer.json"
        )
    ranks = _read_ranks(path)
    # As in tiktoken, a word that is a token is taken whole.
    model = {"type": "BPE", "vocab": ranks, "merges": list(_merges(ranks)), "ignore_merges": True}
    return {
        "model": model,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_SPLIT, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "added_tokens": list(_control_tokens(len(ranks), tokenizer_config)),
    }


def _read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(_SPELLING)] = int(rank)
        except ValueError:
            raise StartupError(
                f"{path}, line {number}: expected a token in base64 and its rank, not {line[:60]!r}"
            ) from None
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise StartupError(f"{path} must number its tokens from 0, with no gap and no repeat")
    if missing := [byte for byte in range(256) if chr(byte).translate(_SPELLING) not in ranks]:
        raise StartupError(f"{path} has no token for the byte {missing[0]:#04x}")
    return ranks


def _merges(ranks: dict[str, int]) -> Iterator[tuple[str, str]]:
    """tiktoken joins any two neighbours that make a token, the lowest rank first."""
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                yield token[:cut], token[cut:]


def _control_tokens(first_id: int, tokenizer_config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config names only some, and the tokenizers library allows no gap in their ids."""
    named = tokenizer_config.get("added_tokens_decoder") or {}
    for token_id in range(first_id, first_id + _CONTROL_TOKENS):
        reserved = {"content": f"<|reserved_token_{token_id}|>"}
        yield {
            "id": token_id,
            "content": named.get(str(token_id), reserved)["content"],
            "special": True,
            **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
        }
