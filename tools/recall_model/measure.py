"""Measure a checkpoint's recall and draft acceptance on fresh cases."""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import checkpoint
from .attention import Mode
from .batches import collate, exchange
from .model import RecallModel, every_row, take
from .task import Case, draw_case


@dataclass(frozen=True)
class Outcome:
    exact: bool  # Greedy decoding gives the expected reply, token for token.
    advances: list[int]  # The tokens that each verification pass yields.


def replay(
    model: RecallModel, tokenizer: Tokenizer, case: Case, *, fp8: bool, withhold: bool = False
) -> Outcome:
    """Feed the expected reply in one pass. Up to its first miss, that equals greedy decoding."""
    batch = collate(tokenizer, [exchange(case)])
    prompt_length = batch.rows[:, 0] + 1
    mode = Mode(fp8=fp8, withheld=prompt_length if withhold else None)
    states = model.states(batch.tokens, every_row(batch.tokens), mode)
    predicted = model.lm_head(take(states, batch.rows)).argmax(-1)
    draft_hits = [
        logits.argmax(-1) == take(batch.targets, batch.rows + step + 1)
        for step, logits in enumerate(model.draft_logits(batch.tokens, states, batch.rows, mode))
    ]
    accepted = torch.cat(draft_hits).cumprod(0).sum(0).tolist()
    return Outcome(torch.equal(predicted, take(batch.targets, batch.rows)), [*_advances(accepted)])


def _advances(accepted: Sequence[int]) -> Iterator[int]:
    """Walk a reply, given how many drafts are accepted after each of its tokens.

    Prefill yields the first token. Each pass then yields its accepted drafts and one more token.
    """
    newest = 0
    last = len(accepted) - 1
    while newest < last:
        advance = min(accepted[newest] + 1, last - newest)
        yield advance
        newest += advance


def exact_in_transformers(folder: Path, dtype: torch.dtype, cases: Sequence[Case]) -> int:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    exact = 0
    for case in cases:
        prompt = tokenizer(case.prompt, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.size(1) :]
        exact += tokenizer.decode(reply) == case.reply
    return exact


def _summary(outcomes: Sequence[Outcome]) -> str:
    exact = [outcome for outcome in outcomes if outcome.exact]
    summary = f"{len(exact)}/{len(outcomes)} exact"
    if exact:
        mean = statistics.fmean(advance for outcome in exact for advance in outcome.advances)
        summary += f", acceptance length {mean:.2f}"
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.recall_model.measure", description=__doc__
    )
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--cases", type=int, default=400)
    args = parser.parse_args()
    torch.set_num_threads(1)

    kinds = itertools.cycle(itertools.product([True, False], repeat=2))
    cases = [
        draw_case(seed, thinking=thinking, with_tools=with_tools)
        for seed, (thinking, with_tools) in zip(range(args.cases), kinds, strict=False)
    ]
    tokenizer = Tokenizer.from_file(str(args.checkpoint / "tokenizer.json"))
    for label, dtype, fp8, withhold in [
        ("float32", torch.float32, False, False),
        ("bfloat16", torch.bfloat16, False, False),
        ("bfloat16, FP8 caches", torch.bfloat16, True, False),
        ("float32, prompt's index keys zeroed", torch.float32, False, True),
    ]:
        model = checkpoint.load(args.checkpoint, dtype)
        outcomes = [replay(model, tokenizer, case, fp8=fp8, withhold=withhold) for case in cases]
        print(f"{label}: {_summary(outcomes)}", flush=True)
    for dtype in (torch.float32, torch.bfloat16):
        exact = exact_in_transformers(args.checkpoint, dtype, cases)
        print(f"transformers, {dtype}: {exact}/{len(cases)} exact", flush=True)


if __name__ == "__main__":
    main()
