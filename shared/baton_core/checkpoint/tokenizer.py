"""A tokenizer's files, put together as transformers does it."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from baton_core.checkpoint import tiktoken_model
from baton_core.checkpoint.files import read_json, read_model_config
from baton_core.errors import StartupError

_Json = dict[str, Any]

# The tokens that a tokenizer class has where its config names none.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_CALL = "<|eom_id|>"  # Llama 3.1's, which SGLang stops at although configs leave it out


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / "tokenizer_config.json", required=False)
        self.path = _vocabulary_file(folder)
        if self.config.get("split_special_tokens"):
            raise StartupError(f"{folder / 'tokenizer_config.json'} sets split_special_tokens")
        self._class = str(self.config.get("tokenizer_class")).removesuffix("Fast")
        try:
            self._definition = self._read_definition()
            self._read_tokens(folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"the tokenizer files in {folder} are malformed: {type(error).__name__}: {error}"
            ) from None

    def definition(self) -> str:
        """The text of a tokenizer.json that needs no other file."""
        added = sorted(self._added.values(), key=lambda token: token["id"])
        return json.dumps(self._definition | self._class_pipeline() | {"added_tokens": added})

    def added_id(self, text: str | None) -> int | None:
        return self._added[text]["id"] if text in self._added else None

    @property
    def forced_bos(self) -> int | None:
        """The token that starts a text even if tokenizer.json adds none, as V3's does not."""
        if self._class == "LlamaTokenizer" and self.config.get("add_bos_token"):
            return self.added_id(self.named_tokens.get("bos_token"))
        return None

    def _read_definition(self) -> _Json:
        if self.path.name == tiktoken_model.FILE:
            return tiktoken_model.read_definition(self.path, self.config)
        return read_json(self.path)

    def _read_tokens(self, folder: Path) -> None:
        self._vocabulary = _vocabulary(self._definition["model"]["vocab"])
        self._added = {each["content"]: each for each in self._definition.get("added_tokens", ())}
        taken = [*self._vocabulary.values(), *(token["id"] for token in self._added.values())]
        self._free_ids = count(max(taken) + 1)

        settings = _CLASS_TOKENS.get(self._class, {}) | self.config
        older_tokens = {}
        if listed := self.config.get("added_tokens_decoder"):
            for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
                self._add(token)
        else:  # the older files count only without that list
            settings |= read_json(folder / "special_tokens_map.json", required=False)
            older_tokens = read_json(folder / "added_tokens.json", required=False)

        named, unnamed = _special_tokens(settings)
        special = {token["content"]: token for token in (*named.values(), *unnamed)}
        for text in sorted(older_tokens.keys() - self._added.keys(), key=older_tokens.__getitem__):
            self._add({"content": text, "special": text in special})
        for text, token in special.items():
            if text not in self._added:
                self._add(token | {"special": True})
        self.named_tokens: dict[str, str] = {name: each["content"] for name, each in named.items()}

    def _add(self, token: _Json) -> None:
        """As the tokenizers library does it: a text that has an id keeps it."""
        text = token["content"]
        token_id = self.added_id(text)
        if token_id is None:
            token_id = self._vocabulary[text] if text in self._vocabulary else next(self._free_ids)
        stated = {"normalized": not token.get("special")} | token
        flags = {flag: bool(stated.get(flag)) for flag in _FLAGS}
        self._added[text] = {"id": token_id, "content": text, **flags}

    def _class_pipeline(self) -> _Json:
        """For Llama's SentencePiece vocabularies, the config says where a space is put in front."""
        pre_tokenizer = self._definition.get("pre_tokenizer") or {"type": "Metaspace"}
        is_byte_level = "ByteLevel" in json.dumps(self._definition.get("decoder"))
        if self._class != "LlamaTokenizer" or pre_tokenizer["type"] != "Metaspace" or is_byte_level:
            return {}
        scheme = "always" if self.config.get("legacy") else "first"
        if self.config.get("add_prefix_space") is False:
            scheme = "never"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": spaces}


def eos_tokens(folder: Path, tokenizer: TokenizerFiles | None = None) -> frozenset[int]:
    """Every token that ends a reply, by the config, the generation config or the tokenizer."""
    config = read_model_config(folder)
    generation_path = folder / "generation_config.json"
    tokens = _listed_eos(config, folder / "config.json")
    tokens += _listed_eos(read_json(generation_path, required=False), generation_path)
    if _vocabulary_file(folder).exists():  # a worker can do without
        tokenizer = tokenizer or TokenizerFiles(folder)
        ids = map(tokenizer.added_id, (tokenizer.named_tokens.get("eos_token"), _END_OF_CALL))
        tokens += [token for token in ids if token is not None]
    # Some configs say -1 for none, and a tokenizer may outgrow its model.
    return frozenset(token for token in tokens if 0 <= token < config["vocab_size"])


def _vocabulary_file(folder: Path) -> Path:
    usual = folder / "tokenizer.json"
    ranks = folder / tiktoken_model.FILE
    return ranks if ranks.exists() and not usual.exists() else usual


def _listed_eos(config: _Json, path: Path) -> list[int]:
    listed = config.get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [listed]
    if not all(isinstance(token, int | None) for token in tokens):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them")
    return [token for token in tokens if token is not None]


def _vocabulary(vocab: dict[str, int] | list[list[Any]]) -> dict[str, int]:
    """A unigram model lists its pieces with their scores."""
    if isinstance(vocab, dict):
        return vocab
    return {piece: token for token, (piece, _) in enumerate(vocab)}


def _special_tokens(settings: _Json) -> tuple[dict[str, _Json], list[_Json]]:
    """Those with a name, such as `bos_token`, and the rest."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named |= extra
        extra = []
    tokens = {name: token for name, value in named.items() if (token := _as_token(value))}
    return tokens, list(filter(None, map(_as_token, extra)))


def _as_token(value: Any) -> _Json | None:
    match value:
        case str(text) if text:
            return {"content": text}
        case {"content": str(text)} if text:
            return dict(value)
    return None
