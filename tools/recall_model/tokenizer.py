"""A byte-level BPE tokenizer with V3.2's control tokens, learned from the task's own text."""

import re
from collections.abc import Iterator

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from .chat_format import ASSISTANT, BOS, DSML, END_THINK, EOS, THINK, USER
from .config import CONFIG
from .task import draw_case

SPECIAL_TOKENS = (BOS, EOS, USER, ASSISTANT, DSML)  # In id order.
THINK_TOKENS = (THINK, END_THINK)

# Only keys and values are split off. Other merges cross spaces and lines, which is what
# shrinks the tools preamble and the DSML tags.
_KEY_OR_VALUE = r"\b[A-Z]{3}\b|[0-9]{1,2}"


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_KEY_OR_VALUE), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG.vocab_size - len(THINK_TOKENS),
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in THINK_TOKENS])
    return tokenizer


def _corpus() -> Iterator[str]:
    """The text between control tokens. The preamble is rare, so it takes the leftover merges."""
    control_token = re.compile("|".join(map(re.escape, SPECIAL_TOKENS + THINK_TOKENS)))
    for index in range(200):
        case = draw_case(f"tokenizer/{index}", with_tools=index < 5)
        yield from control_token.split(case.prompt + case.reply)
