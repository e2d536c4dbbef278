"""Text to tokens and back, keeping the caller's text apart from the prompt's control tokens."""

import re
import secrets
from collections.abc import Container, Iterable

import llguidance
import tokenizers

from baton_core.checkpoint.tokenizer import TokenizerFiles
from baton_core.errors import StartupError
from baton_gateway.scanner import Markers

# Put inside a control token's text to keep it text. No request can hold it: it is half a
# surrogate pair, and `jsontext` replaces those.
QUOTE = "\ud800"

# Many tokenizers flag neither their role tokens nor their think tags as special.
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]|｜.+｜")


def unquote(text: str) -> str:
    return text.replace(QUOTE, "")


class Tokenizer:
    def __init__(self, files: TokenizerFiles, control_tokens: Container[str] = ()) -> None:
        """`control_tokens` adds to those that are flagged as special or look like markup."""
        definition = files.definition()
        try:
            self._full = tokenizers.Tokenizer.from_str(definition)
            # The worker's grammars see tokens through this same library.
            vocabulary = llguidance.LLTokenizer(definition, eos_token=0, slices=[])
        except Exception as error:  # tokenizers raises the base class
            raise StartupError(f"{files.path} cannot be used as a tokenizer: {error}") from None
        self._full.no_truncation()
        self._full.no_padding()

        added = self._full.get_added_tokens_decoder()
        self._pieces = [vocabulary.decode_bytes([i]) for i in range(vocabulary.vocab_size)]
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.control_tokens = {
            token.content: i
            for i, token in added.items()
            if token.special
            or token.content in control_tokens
            or _LOOKS_LIKE_MARKUP.fullmatch(token.content)
        }
        self.grammar_tokens = {
            token.content: i for i, token in added.items() if vocabulary.is_special_token(i)
        }
        self._control = Markers(*self.control_tokens)
        self._aliased = _AliasedTokenizer(self._full, self.control_tokens)
        self.named_tokens = files.named_tokens
        self._forced_bos = files.forced_bos
        # SentencePiece puts a space before the first word, which is no part of the text.
        self.pads_first_word = self.decode(self.encode("a")).startswith(" ")

    def quote(self, text: str) -> str:
        """`text`, changed so that `encode` finds no control token in it, whatever comes next."""
        text = self._control.pattern.sub(lambda found: QUOTE.join(found[0]) + QUOTE, text)
        return text + QUOTE if self._control.undecided(text) < len(text) else text

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Releases the GIL, as only the library's batch calls do."""
        if QUOTE in text:
            aliased = self._control.pattern.sub(lambda found: self._aliased.alias(found[0]), text)
            tokens = self._aliased.encode(unquote(aliased))
            if add_special_tokens:
                tokens = self._with_special_tokens(tokens)
        else:
            [encoding] = self._full.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            tokens = encoding.ids
        bos = self._forced_bos
        if add_special_tokens and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    def starts(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode` starts in `text`. An added one has no width."""
        [encoding] = self._full.encode_batch([text], add_special_tokens=add_special_tokens)
        starts = []
        reached = 0
        for start, end in encoding.offsets:
            # Some post-processors leave a token's leading space out of its span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def piece(self, token: int) -> bytes:
        """A token's bytes. Embeddings are often padded with rows that have none."""
        return self._pieces[token] if token < len(self._pieces) else b""

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def label(self, token: int) -> str:
        """A token's text, or its bytes as OpenAI spells them if it is part of a character."""
        piece = self.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Between those that tokenizer.json puts around any text."""
        sample = self._full.encode("a")
        start = sample.special_tokens_mask.index(0)
        end = len(sample) - sample.special_tokens_mask[::-1].index(0)
        return [*sample.ids[:start], *tokens, *sample.ids[end:]]


class _AliasedTokenizer:
    """A tokenizer that knows the control tokens only by secret names, so that their text is text.

    Encoding the pieces between them one by one would not do: added tokens strip the spaces beside
    them, and SentencePiece treats the start of a text differently.
    """

    def __init__(self, full: tokenizers.Tokenizer, control_tokens: dict[str, int]) -> None:
        secret = secrets.token_hex(16)
        self._aliases = {text: f"<{secret}{token}>" for text, token in control_tokens.items()}
        self._tokenizer = tokenizers.Tokenizer(full.model)
        self._tokenizer.normalizer = full.normalizer
        self._tokenizer.pre_tokenizer = full.pre_tokenizer
        renamed = {
            token: self._renamed(added) for token, added in full.get_added_tokens_decoder().items()
        }
        self._tokenizer.add_tokens(list(renamed.values()))
        self._real_ids = {
            self._tokenizer.token_to_id(each.content): token for token, each in renamed.items()
        }

    def alias(self, control_token: str) -> str:
        return self._aliases[control_token]

    def encode(self, text: str) -> list[int]:
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [self._real_ids.get(token, token) for token in encoding.ids]

    def _renamed(self, added: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if alias := self._aliases.get(added.content):
            return tokenizers.AddedToken(
                alias, lstrip=added.lstrip, rstrip=added.rstrip, normalized=False
            )
        return added
