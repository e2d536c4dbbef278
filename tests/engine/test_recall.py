"""The trained test model: its answers need the right tokens selected, and its drafts are good."""

import pytest
import torch
from tokenizers import Tokenizer

from baton_engine.cache.description import page_bytes
from baton_engine.cache.storage import KVCache
from tests.support.checkpoints import RECALL
from tests.support.workers import generation, workers
from tools.recall_model.task import draw_case

CASES = [draw_case(seed, thinking=seed % 2 == 0) for seed in range(20)]
FLAGS = {"speculative_algorithm": "EAGLE", "dtype": "bfloat16", "max_total_tokens": 8192}


async def recall(**flags):
    """The share of replies that are exactly right, and the mean acceptance length."""
    tokenizer = Tokenizer.from_file(str(RECALL / "tokenizer.json"))
    prompts = [tokenizer.encode(case.prompt, add_special_tokens=False).ids for case in CASES]
    requests = [generation(prompt, 40, stop_tokens=frozenset([1])) for prompt in prompts]
    async with workers(RECALL, **FLAGS | flags) as pair:
        replies = await pair.generate_all(requests)
        status = pair.decode.status
    texts = [tokenizer.decode(reply.tokens, skip_special_tokens=False) for reply in replies]
    right = sum(text == case.reply for text, case in zip(texts, CASES, strict=True))
    return right / len(CASES), 1 + status.accepted_tokens / status.verify_steps


def withhold(monkeypatch, name):
    """Buffers whose names contain `name` arrive as zeros."""
    restore = KVCache.write_pages

    def lossy(cache, pages, shard, data):
        restore(cache, pages, shard, data)
        lost = {buffer: heads for buffer, heads in shard.items() if name in buffer.name}
        size = len(pages) * page_bytes(lost, cache.page_size)
        restore(cache, pages, lost, torch.zeros(size, dtype=torch.uint8))

    monkeypatch.setattr(KVCache, "write_pages", lossy)


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
async def test_recall_and_acceptance_are_the_same_in_every_layout(cache):
    right, acceptance = colocated = await recall(kv_cache_dtype=cache, prefill_workers=0)
    assert right >= 0.95 and acceptance >= 2.5
    assert await recall(kv_cache_dtype=cache) == colocated
    assert await recall(kv_cache_dtype=cache, tp_size=2, attn_cp_size=2) == colocated
    assert (
        await recall(kv_cache_dtype=cache, tp_size=2, dp_size=2, enable_dp_attention=True)
        == colocated
    )
    print(colocated)


async def test_recall_collapses_without_the_index_keys(monkeypatch):
    withhold(monkeypatch, "indexer")
    right, _ = await recall()
    print(right)
    assert right <= 0.2
