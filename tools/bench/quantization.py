"""What `--quantization` costs: python -m tools.bench.quantization MODEL GSM8K_TEST.jsonl

It scores the second halves of eight chunks of 512 tokens, as `llama-perplexity` does, and compares
the whole distribution at each token with that of the unquantised weights.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from baton_core.checkpoint import locate
from baton_core.settings import Settings
from baton_engine.cache.storage import KVCache
from baton_engine.models.batch import Batch, BatchSize
from baton_engine.ranks.loading import open_checkpoint, preflight
from tools.bench.workloads import model_path, report

_PROBLEMS = 60
_CHUNKS = 8
_CHUNK_TOKENS = 512


def chunks_of(model: str, problems: Path) -> Tensor:
    with problems.open(encoding="utf-8") as lines:
        rows = map(json.loads, islice(lines, _PROBLEMS))
        text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows)
    tokenizer = Tokenizer.from_file(str(locate(model, weights=False) / "tokenizer.json"))
    tokens = tokenizer.encode(text).ids[: _CHUNKS * _CHUNK_TOKENS]
    return torch.tensor(tokens, dtype=torch.int32).view(_CHUNKS, _CHUNK_TOKENS)


@torch.inference_mode()
def score(settings: Settings, chunks: Tensor) -> tuple[Tensor, int]:
    """The log-probabilities [scored tokens, vocabulary], and the bytes of the weights."""
    config, ops = preflight(settings, "decode")
    checkpoint = open_checkpoint(config)
    topology = config.topology(0)
    inventory = config.inventory(checkpoint.outline(), ops)
    model = config.load(checkpoint, ops, topology, lambda nbytes: None)
    cache = KVCache(inventory.cache, 1, _CHUNK_TOKENS, ops)
    positions = torch.arange(_CHUNK_TOKENS, dtype=torch.int32)
    tables = dict.fromkeys(cache.groups, torch.zeros(1, 1, dtype=torch.int32))
    size = BatchSize([_CHUNK_TOKENS], 1, _CHUNK_TOKENS)
    batch = Batch.of(positions, torch.zeros_like(positions), size, tables, cache, topology)
    states = [model(chunk, batch)[_CHUNK_TOKENS // 2 : -1] for chunk in chunks]
    return model.logits(torch.cat(states)).log_softmax(1), inventory.weight_bytes


def describe(logprobs: Tensor, expected: Tensor) -> str:
    divergence = (expected.exp() * (expected - logprobs)).sum(1).mean()
    agreement = (logprobs.argmax(1) == expected.argmax(1)).float().mean()
    return f"mean KL {divergence:.4f}, same top token {agreement:.1%}"


def main(model: str, problems: Path) -> None:
    settings = Settings.load(model_path=model_path(model), device="cpu")
    chunks = chunks_of(settings.model_path, problems)
    expected, nbytes = score(settings, chunks)
    report(f"{model} in bf16", f"{nbytes / 1e6:,.0f} MB")
    for quantization in "int8", "int4":
        logprobs, nbytes = score(settings.changed(quantization=quantization), chunks)
        report(
            f"{model} in {quantization}", f"{nbytes / 1e6:,.0f} MB, {describe(logprobs, expected)}"
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
