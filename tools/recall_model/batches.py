"""Turns cases into token batches that are scored only where the next token is predictable."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import chat_format
from .task import Case, table_text

UNSCORED = -100  # cross_entropy's default ignore_index.

Passage = list[tuple[str, bool]]  # Pieces of text, and whether each is scored.


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [batch, length]
    targets: Tensor  # [batch, length]: the next token, or UNSCORED.
    rows: Tensor  # [batch, scored]: the positions with a target, padded with one that has none.


def exchange(case: Case) -> Passage:
    return [(case.prompt, False), (case.reply, True)]


def follow_up(case: Case, rng: random.Random) -> Passage:
    """Another question about the same table, which spares reading a new one."""
    again = replace(case, key=rng.choice(list(case.table)), thinking=rng.random() < 0.5)
    question = chat_format.user_turn("\n" + again.question, thinking=again.thinking)
    return [(question, False), (again.reply, True)]


def bare_table(case: Case) -> Passage:
    return [(chat_format.BOS + table_text(case.table.items()), False)]


def drill(case: Case, rng: random.Random) -> Passage:
    """One line of the table again: a lookup for the price of four tokens."""
    key = rng.choice(list(case.table))
    return [(f"{key}=", False), (str(case.table[key]), True), ("\n", False)]


def collate(tokenizer: Tokenizer, passages: Sequence[Passage]) -> Batch:
    sequences, targets = zip(*(_encode(tokenizer, passage) for passage in passages), strict=True)
    tokens = pad_sequence(list(sequences), batch_first=True)
    rows = [torch.where(target != UNSCORED)[0] for target in targets]
    return Batch(
        tokens,
        pad_sequence(list(targets), batch_first=True, padding_value=UNSCORED),
        pad_sequence(rows, batch_first=True, padding_value=tokens.size(1) - 1),
    )


def _encode(tokenizer: Tokenizer, passage: Passage) -> tuple[Tensor, Tensor]:
    tokens: list[int] = []
    labels: list[int] = []
    for text, scored in passage:
        ids = tokenizer.encode(text).ids
        tokens += ids
        labels += ids if scored else [UNSCORED] * len(ids)
    return torch.tensor(tokens), torch.tensor([*labels[1:], UNSCORED])
