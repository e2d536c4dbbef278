"""The memory budget of a GPU rank of full-size V3.2, and the chunks that follow from it."""

import logging
import re
from dataclasses import replace
from functools import cache

import pytest

from baton_core.errors import StartupError
from baton_engine.config.memory import GIB, MemoryBudget
from baton_engine.handoff.limits import INBOX_BYTES, SEND_BUDGET_BYTES
from baton_engine.ranks import loading
from baton_kernels import Ops
from tests.support.checkpoints import random_prompt
from tests.support.workers import Worker, generation, settings_for, workers
from tools.random_checkpoint import PUBLISHED
from tools.rehearse import CP, DP, H200_BYTES, gpu_config

FLAGS = {"dp": DP, "cp": CP}


@cache
def inventory_of(name):
    config = gpu_config(PUBLISHED, "prefill", FLAGS[name])
    return config.inventory(config.published_layout(), Ops(config.dtype))


def budget_of(name, role, **flags):
    config = gpu_config(PUBLISHED, role, FLAGS[name] | flags)
    return MemoryBudget(config, inventory_of(name), H200_BYTES, dedicated=True)


def static_bytes(budget):
    tokens = (budget.pages() + 1) * budget.config.settings.page_size
    return budget.inventory.weight_bytes + tokens * budget.token_bytes


def assert_fills(used, limit):
    assert limit - GIB / 100 < used <= limit


@pytest.mark.parametrize(("name", "role"), [("dp", "prefill"), ("dp", "decode"), ("cp", "prefill")])
def test_the_cache_takes_the_fraction_or_what_the_overhead_leaves(name, role):
    modest = budget_of(name, role, mem_fraction_static=0.75)
    assert_fills(static_bytes(modest), 0.75 * H200_BYTES)
    greedy = budget_of(name, role, mem_fraction_static=1)
    assert greedy.overhead.activations == greedy.config.activation_bytes
    assert_fills(static_bytes(greedy) + greedy.overhead.total, H200_BYTES)


def test_graphs_and_buffers_are_counted_where_they_exist():
    decode = budget_of("dp", "decode").overhead
    kept_logits = sum((1, 2, 3, 4, 6, 8, 12, 16, 24, 32)) * 4 * PUBLISHED["vocab_size"] * 4
    assert decode.graphs > kept_logits and decode.transfer_buffers == INBOX_BYTES
    assert budget_of("dp", "decode", disable_cuda_graph=True).overhead.graphs == 0
    alone = budget_of("dp", "decode", prefill_workers=0).overhead
    assert alone.transfer_buffers == 0 and 4 * GIB < alone.runtime < decode.runtime
    assert budget_of("dp", "decode", kv_transfer="host").overhead.runtime == alone.runtime
    prefill = budget_of("dp", "prefill").overhead
    assert (prefill.graphs, prefill.transfer_buffers) == (0, SEND_BUDGET_BYTES + 16 * 79_608)
    assert budget_of("cp", "prefill").overhead.transfer_buffers == (2 * 65_536 + 64) * 48_856


def test_workers_that_share_a_gpu_leave_room_for_both_overheads():
    budget = budget_of("dp", "decode", mem_fraction_static=0.5)
    shared = replace(budget, device_bytes=2 * H200_BYTES, workers=2)
    assert_fills(static_bytes(shared) + shared.overhead.total, H200_BYTES)


@pytest.mark.parametrize("size", [8 * 65_536, -1])
def test_a_decode_worker_gives_up_chunk_size_and_not_cache(size):
    asked = budget_of("dp", "decode", chunked_prefill_size=size)
    fitted = asked.fitted()
    assert 2048 <= fitted.config.chunk_size < 65_536
    assert fitted.pages() == budget_of("dp", "decode").pages()
    doubled = fitted.with_chunk_size(2 * fitted.config.chunk_size)
    assert doubled.usable_bytes < fitted.usable_bytes


def test_a_small_cache_leaves_room_for_larger_chunks():
    flags = {"chunked_prefill_size": -1, "mem_fraction_static": 0.95}
    small = budget_of("dp", "decode", max_total_tokens=4096, **flags).fitted()
    assert small.config.chunk_size > budget_of("dp", "decode", **flags).fitted().config.chunk_size
    assert small.pages() == 4096 // 16


@pytest.mark.parametrize(("role", "prefill_workers"), [("prefill", 1), ("decode", 0)])
def test_an_unlimited_chunk_is_lowered_and_a_huge_one_refused(role, prefill_workers):
    unlimited = budget_of("dp", role, chunked_prefill_size=-1, prefill_workers=prefill_workers)
    assert 2048 <= unlimited.fitted().config.chunk_size < 65_536
    assert unlimited.fitted().pages() == budget_of("dp", role).pages()
    budget = budget_of("dp", role, chunked_prefill_size=2**23, prefill_workers=prefill_workers)
    with pytest.raises(StartupError, match="1,048,576 prompt tokens is too large") as refusal:
        budget.fitted().pages()
    size = int(re.search(r"give --chunked-prefill-size (\d+)", str(refusal.value))[1])
    assert budget_of("dp", role, chunked_prefill_size=size, prefill_workers=prefill_workers).pages()


@pytest.mark.parametrize(("size", "each"), [(None, 2048), (16_384, 2048), (65_536, 8192), (3, 1)])
def test_the_chunk_is_divided_among_the_replicas(size, each):
    assert budget_of("dp", "decode", chunked_prefill_size=size).config.chunk_size == each


async def test_a_replica_reports_its_own_chunk_and_keeps_to_it(v32):
    flags = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "chunked_prefill_size": 16}
    async with workers(v32, prefill_workers=0, **flags) as pair:
        await pair.generate(generation(random_prompt(30)))
        assert pair.decode.status.chunk_size == 8
        assert max(len(segment.tokens) for segment in pair.decode.segments) == 8


async def test_every_rank_takes_the_chunk_of_the_one_with_least_room(v32, monkeypatch, caplog):
    def as_on_a_gpu(config, inventory):
        is_first = any(".experts.0." in name for name in inventory.tensors)
        budget = MemoryBudget(config, inventory, 0, dedicated=True)
        overhead = budget.with_chunk_size(4096 if is_first else 1024).overhead.total
        cache_bytes = (2048 + 4) * budget.token_bytes
        return replace(budget, device_bytes=overhead + inventory.weight_bytes + cache_bytes)

    monkeypatch.setattr(loading, "local_budget", as_on_a_gpu)
    with caplog.at_level(logging.INFO):
        worker = Worker(settings_for(v32, tp_size=2, chunked_prefill_size=-1), "decode")
    assert [rank.config.chunk_size for rank in worker.ranks] == [1024, 1024]
    assert worker.engine.status().chunk_size == 1024
    assert worker.engine.status().pages_total == 2048 // 4
    assert caplog.text.count("in chunks of 1024 tokens") == 1
