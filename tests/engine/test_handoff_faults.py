"""A hand-off that fails costs one request some time, and the mesh hears of it."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from baton_core.network import free_port
from baton_decode import peers
from baton_decode.prefill_source import PrefillSource
from baton_engine.connector import connector, receiving
from baton_engine.distributed.process_groups import PeerLostError, ProcessGroup
from baton_engine.handoff import receiver
from tests.support.checkpoints import random_prompt
from tests.support.oracle import oracle
from tests.support.waiting import eventually
from tests.support.workers import Pair, Worker, generation, running, settings_for, workers


async def handed_off(pair, model, length=30, seed=0):
    """Checks the reply to a fresh prompt, and says whether its KV came from the prefill worker."""
    prompt = random_prompt(length, seed)
    reply = await pair.generate(generation(prompt))
    oracle(model).check(prompt, reply)
    return reply.stats.handed_off_tokens > 0


async def refusal(pair):
    """What the decode worker tells the routers about the prefill worker."""
    return (await pair.decode.announced_status()).refused_peers.get(pair.prefill.status.id)


async def until_trusted(pair):
    async def is_trusted():
        return not await refusal(pair)

    await eventually(is_trusted)


async def test_a_peer_whose_pages_never_arrive_is_avoided_and_the_routers_are_told(
    llama, held_chunks, monkeypatch
):
    monkeypatch.setattr(receiving, "STALL_SECONDS", 0.1)
    async with workers(llama) as pair:
        for seed in range(2):
            assert not await handed_off(pair, llama, seed=seed)
            assert len(held_chunks) == 1
        assert await refusal(pair) == "pages were announced, but never arrived"
        assert (await pair.decode.announced_status()).handoff_failures == 1


async def test_a_refusal_for_max_pairs_is_told_to_the_routers_until_there_is_room(
    llama, monkeypatch
):
    monkeypatch.setattr(peers, "IDLE_SECONDS", 1000)
    async with (
        workers(llama, max_pairs=1) as first,
        running(Worker(settings_for(llama), "decode")) as (decode,),
    ):
        second = Pair(first.prefill, decode)
        assert await handed_off(first, llama)
        assert not await handed_off(second, llama)
        assert "--max-pairs" in await refusal(second)
        await first.decode.stop()
        await until_trusted(second)
        assert await handed_off(second, llama, seed=1)


async def test_a_send_that_fails_is_reported_to_the_decode_worker(llama, monkeypatch, caplog):
    def fail(*_):
        raise PeerLostError("the wire is cut")

    monkeypatch.setattr(ProcessGroup, "send", fail)
    monkeypatch.setattr(receiving, "STALL_SECONDS", 1000)
    async with workers(llama) as pair:
        assert not await handed_off(pair, llama)
    assert "hand-off failed" in caplog.text


async def test_a_chunk_of_the_wrong_size_breaks_the_link_and_a_probe_pairs_again(
    llama, held_chunks, caplog
):
    async with workers(llama) as pair:
        asking = asyncio.create_task(handed_off(pair, llama))
        await eventually(lambda: held_chunks)
        end, chunk = held_chunks.pop()
        held_chunks.append((end, replace(chunk, data=chunk.data.repeat(2))))
        held_chunks.release()
        assert not await asking and "hand-off failed" in caplog.text
        assert pair.decode.status.kv_bytes_received == 0
        await until_trusted(pair)
        assert await handed_off(pair, llama, seed=1)


async def test_an_unexpected_error_in_a_source_costs_only_the_hand_off(llama, monkeypatch, caplog):
    async def crash(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(PrefillSource, "fetch", crash)
    async with workers(llama) as pair:
        assert not await handed_off(pair, llama)
    assert "hand-off crashed" in caplog.text and "ZeroDivisionError" in caplog.text


async def test_a_long_local_step_is_not_blamed_on_the_peer(llama, held_chunks, monkeypatch):
    """The pages are announced before the step, and sent during it. It never polls."""
    monkeypatch.setattr(receiving, "STALL_SECONDS", 1.5)
    async with workers(llama) as pair:
        handoff = pair.decode.ranks[0].handoff
        links = pair.decode.engine.connector.links
        end_step = handoff.end_step

        def end_a_long_step(plan, *, may_wait):
            end_step(plan, may_wait=may_wait)
            if may_wait and held_chunks and not links.has_work:
                held_chunks.release()
                time.sleep(2)

        handoff.end_step = end_a_long_step
        assert await handed_off(pair, llama)
        assert not await refusal(pair)


async def test_a_slow_peer_holds_up_only_its_own_pages(llama, held_chunks, monkeypatch):
    monkeypatch.setattr(connector, "SEND_BUDGET_BYTES", 0)  # leaves two chunks, of four pages
    async with (
        workers(llama, chunked_prefill_size=16, prefill_flags={"max_running_requests": 2}) as slow,
        running(Worker(settings_for(llama), "decode")) as (decode,),
    ):
        asking = asyncio.gather(*(handed_off(slow, llama, 100, seed) for seed in range(2, 6)))
        active = slow.prefill.engine.schedulers[0].active
        await eventually(lambda: slow.prefill.engine.request_count == 4)
        await eventually(lambda: active and active[0].computed == 99)
        (slow_end,) = {end for end, _ in held_chunks}
        held_chunks.holds = lambda end: end is slow_end
        assert await handed_off(Pair(slow.prefill, decode), llama, 100, seed=1)
        assert sum(chunk.header.pages for _, chunk in held_chunks) == 4
        held_chunks.release()
        assert all(await asking)


async def test_ranks_that_want_the_same_heads_share_one_copy(v32, held_chunks):
    async with workers(v32, decode_tp_size=4) as pair:
        asking = asyncio.create_task(handed_off(pair, v32, 41))
        unsent = await eventually(lambda: pair.prefill.engine.connector.links.unsent_bytes)
        assert unsent == 10 * pair.prefill.ranks[0].cache.page_bytes[0]
        assert len(held_chunks) == 4 and len({chunk for _, chunk in held_chunks}) == 1
        held_chunks.release()
        assert await asking
        await eventually(lambda: pair.prefill.engine.is_idle)
        assert pair.decode.status.kv_bytes_received == 4 * unsent


async def test_a_full_inbox_makes_the_sender_wait_on_the_host_route(llama, monkeypatch):
    monkeypatch.setattr(receiver, "INBOX_BYTES", 1)
    may_step = threading.Event()
    async with workers(llama, chunked_prefill_size=8, kv_transfer="host") as pair:
        rank = pair.decode.ranks[0]
        pair.decode.before_step = lambda plan: rank.handoff.links and may_step.wait(60)
        asking = asyncio.create_task(handed_off(pair, llama, 81))
        chunk_bytes = 2 * rank.cache.page_bytes[0]
        links = pair.prefill.engine.connector.links
        await eventually(
            lambda: links.unsent_bytes == 9 * chunk_bytes and rank.handoff.inbox.held_bytes
        )
        assert rank.handoff.inbox.held_bytes == chunk_bytes
        may_step.set()
        assert await asking


async def test_the_bootstrap_port_is_the_one_that_was_given(llama, held_chunks):
    port = free_port()
    async with workers(llama, disaggregation_bootstrap_port=port) as pair:
        held_chunks.release()
        assert await handed_off(pair, llama)
        (link,) = pair.prefill.ranks[0].handoff.links.values()
        assert link.spec.rendezvous.endswith(f":{port}")


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_link_that_closes_before_both_ends_have_opened_it_leaves_no_thread(llama, role):
    def link_threads():
        return {thread for thread in threading.enumerate() if ">" in thread.name}

    others = link_threads()
    async with workers(llama) as pair:
        late = getattr(pair, role)
        late.before_step = lambda plan: plan.open_links and late.is_stopping.wait(60)
        late.ranks[0].handoff.open = lambda link: None
        call = pair.call(generation(random_prompt(30)))
        await eventually(lambda: link_threads() - others)
        await late.stop()
        await eventually(lambda: not link_threads() - others, seconds=20)
        call.cancel()
