"""The route that KV takes between devices, when it leaves, and which thread moves it."""

import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
import torch

from baton_core.network import LOOPBACK
from baton_engine.cache.storage import KVCache
from baton_engine.connector.links import LinkTable
from baton_engine.connector.sending import SendBudget
from baton_engine.distributed import nccl
from baton_engine.distributed.device_thread import DeviceThread, WrongThreadError
from baton_engine.distributed.process_groups import Interface, ProcessGroup, host_store
from baton_engine.handoff import communicators, receiver, sender
from baton_engine.handoff.communicators import Communicator, GlooCommunicator
from baton_engine.handoff.inbox import Inbox
from baton_engine.handoff.limits import SEND_BUDGET_BYTES, transfer_buffer_bytes
from baton_engine.handoff.pairs import SENDER, SendingEnd
from baton_engine.handoff.transports import HOST_ONLY, can_link_directly
from baton_engine.models.decoder import DecoderLayer
from baton_engine.scheduling.plan import Transport
from tests.engine.test_handoff import EAGLE, cached_bytes
from tests.engine.test_handoff_faults import handed_off, refusal, until_trusted
from tests.support.checkpoints import random_prompt
from tests.support.nccl import REMOTE_ERROR, FakeNccl
from tests.support.waiting import eventually, wait_for
from tests.support.workers import Pair, Worker, generation, running, settings_for, workers
from tools.gpu_check.collectives import check_binding

DP2 = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}


@pytest.fixture
def posts(monkeypatch):
    """The side and size of each chunk that is posted to a communicator."""
    posts, post = [], Communicator.post

    def note(communicator, end, data):
        if len(data) > 1:  # one byte connects a pair
            posts.append((end.side, len(data)))
        post(communicator, end, data)

    monkeypatch.setattr(Communicator, "post", note)
    return posts


@pytest.fixture
def fake_nccl(monkeypatch):
    """CPU ranks go through the NCCL communicator and its binding."""
    library = FakeNccl()
    monkeypatch.setattr(nccl.ctypes, "CDLL", _loading(library, nccl.ctypes.CDLL))
    monkeypatch.setattr(communicators, "GlooCommunicator", communicators.NcclCommunicator)
    monkeypatch.setattr("baton_decode.peers.IDLE_SECONDS", 1000)
    nccl._library.cache_clear()
    yield library
    nccl._library.cache_clear()
    assert not library.breaches


def _loading(library, load):
    return lambda name, *rest, **options: (
        library if name == "libnccl.so.2" else load(name, *rest, **options)
    )


@pytest.mark.parametrize(
    ("prefill", "decode"), [("auto", "auto"), ("host", "auto"), ("auto", "host")]
)
async def test_either_worker_can_force_the_route_through_host_memory(llama, posts, prefill, decode):
    async with workers(llama, kv_transfer=decode, prefill_flags={"kv_transfer": prefill}) as pair:
        assert await handed_off(pair, llama)
        size = pair.decode.status.kv_bytes_received
    assert posts == ([] if "host" in (prefill, decode) else [(0, size), (1, size)])


@pytest.mark.parametrize(
    ("receivers", "is_direct"),
    [
        ([Transport("NCCL 22809", "c")], True),
        ([Transport("NCCL 22809", "c"), Transport("NCCL 22809", "b")], False),
        ([Transport("NCCL 22907", "c")], False),
        ([Transport("gloo", "c")], False),
        ([HOST_ONLY], False),
        ([], False),
    ],
)
def test_a_direct_link_needs_one_back_end_and_a_device_for_each_rank(receivers, is_direct):
    senders = [Transport("NCCL 22809", "a"), Transport("NCCL 22809", "b")]
    assert can_link_directly(senders, receivers) == is_direct


async def test_layers_leave_while_later_ones_are_computed(v32, monkeypatch):
    events, call, post = [], DecoderLayer.__call__, Communicator.post

    def note_layer(layer, *operands):
        if layer in prefill.model.layers:
            events.append("layer")
        return call(layer, *operands)

    def note_post(communicator, end, data):
        if end.side == SENDER:
            events.append("send")
        post(communicator, end, data)

    monkeypatch.setattr(sender, "EARLY_BYTES", 1)
    prompt = random_prompt(50)
    async with workers(v32, kv_cache_dtype="fp8_e4m3", **EAGLE) as pair:
        prefill = pair.prefill.ranks[0]
        await pair.generate(generation(random_prompt(9, seed=1), 1))  # connects the link
        await eventually(lambda: pair.prefill.engine.is_idle)
        monkeypatch.setattr(DecoderLayer, "__call__", note_layer)
        monkeypatch.setattr(Communicator, "post", note_post)
        assert (await pair.generate(generation(prompt, 1))).stats.handed_off_tokens == 49
        assert torch.equal(cached_bytes(pair.prefill, prompt), cached_bytes(pair.decode, prompt))
    assert events[:3] == ["layer", "send", "layer"]
    assert events.count("send") == len(prefill.model.layers) + 1  # and the draft layer


async def test_small_layers_leave_together_in_one_copy(v32, monkeypatch):
    copies, read = [], KVCache.read_pages
    monkeypatch.setattr(KVCache, "read_pages", lambda *args: copies.append(args) or read(*args))
    async with workers(v32) as pair:
        assert await handed_off(pair, v32)
    ((cache, _, shard),) = copies
    assert shard == cache.shard


async def test_a_receive_is_posted_only_once_its_send_is_running(llama, posts, monkeypatch):
    looks = []

    def starts_late(communicator):
        looks.append(list(posts))
        threading.Event().wait(0.005)
        return len(looks) > 20

    monkeypatch.setattr(GlooCommunicator, "_has_started", starts_late)
    async with workers(llama) as pair:
        assert await handed_off(pair, llama)
    assert looks == [posts[:1]] * 21 and len(posts) == 2


async def test_the_inbox_holds_no_more_than_its_limit(llama, monkeypatch):
    """The device is slow to write what has arrived, until the sender has been made to wait."""
    release, is_full = Inbox.release, threading.Event()
    unwritten, held = [], []

    def release_late(inbox, chunks):
        unwritten.extend(chunks)
        held.append(inbox.held_bytes)
        if is_full.is_set():
            release(inbox, unwritten.copy())
            unwritten.clear()

    prefill = Worker(settings_for(llama, chunked_prefill_size=8), "prefill")
    chunk_bytes = 2 * prefill.ranks[0].cache.page_bytes[0]
    monkeypatch.setattr(receiver, "INBOX_BYTES", receiver.CHUNK_BYTES + 3 * chunk_bytes)
    monkeypatch.setattr(Inbox, "release", release_late)
    async with running(prefill, Worker(settings_for(llama), "decode")) as (_, decode):
        asking = asyncio.create_task(handed_off(Pair(prefill, decode), llama, 81))
        links = prefill.engine.connector.links
        await eventually(lambda: len(unwritten) == 3 and links.unsent_bytes == 7 * chunk_bytes)
        is_full.set()
        assert await asking
    assert max(held) == 3 * chunk_bytes


@pytest.mark.parametrize("links", [1, 4, 32])
def test_links_that_never_drain_stay_within_the_planned_send_buffers(links):
    page_bytes = 3 << 20
    budget = SendBudget(SEND_BUDGET_BYTES, LinkTable(lambda: None))
    pages = sum(budget.take(f"{link}", 9999, page_bytes) for link in [*range(links)] * 3)
    planned = transfer_buffer_bytes(
        "prefill", page_bytes, chunk_bytes=128 * page_bytes, links=links
    )
    assert planned / 3 < pages * page_bytes <= planned


async def test_a_frozen_peer_is_aborted_on_the_step_thread_while_others_are_served(
    llama, posts, monkeypatch
):
    aborts, abort, thaw = [], GlooCommunicator._abort, threading.Event()

    def note(lost):
        aborts.extend((each.is_in_flight, threading.current_thread().name) for each in lost)
        abort(lost)

    monkeypatch.setattr(GlooCommunicator, "_abort", note)
    monkeypatch.setattr("baton_decode.peers.IDLE_SECONDS", 1000)
    async with (
        workers(llama) as frozen,
        running(Worker(settings_for(llama), "decode")) as (decode,),
    ):
        other = Pair(frozen.prefill, decode)
        assert await handed_off(frozen, llama)
        frozen.decode.before_step = lambda plan: plan.replicas[0].recvs and thaw.wait(60)
        with monkeypatch.context() as patch:
            patch.setattr(communicators, "CHUNK_DEADLINE", timedelta(seconds=0.5))
            asking = asyncio.create_task(handed_off(frozen, llama, seed=1))
            await eventually(lambda: len(posts) == 3)
        assert await handed_off(other, llama, seed=2)
        await eventually(lambda: aborts)
        assert aborts[0] == (True, "step_0")
        assert await handed_off(other, llama, seed=3)
        thaw.set()
        assert not await asking


async def test_a_helper_thread_that_calls_a_communicator_fails_the_test(llama, monkeypatch):
    """Even though the helper hides the error."""
    announce = SendingEnd.announce

    def poll_communicator():
        with suppress(Exception):
            for link in pair.prefill.ranks[0].handoff.links.values():
                link.communicator.is_idle()

    def announce_with_a_helper(end, chunk):
        helper = threading.Thread(target=poll_communicator, name="helper")
        helper.start()
        helper.join()
        announce(end, chunk)

    monkeypatch.setattr(SendingEnd, "announce", announce_with_a_helper)
    with pytest.raises(WrongThreadError, match="helper called a communicator of step_0's device"):
        async with workers(llama) as pair:
            await pair.generate(generation(random_prompt(30)))


async def test_a_process_group_refuses_a_second_thread_once_its_rank_has_loaded():
    thread = DeviceThread()
    group = ProcessGroup(host_store(LOOPBACK), "model", 0, 1, Interface(LOOPBACK), thread)
    await asyncio.to_thread(group.all_gather, torch.ones(1))
    group.all_gather(torch.ones(1))
    thread.hand_over()
    assert group.all_reduce_(torch.ones(1)) == 1
    with pytest.raises(WrongThreadError):
        await asyncio.to_thread(group.all_gather, torch.ones(1))


async def test_a_link_has_one_nccl_communicator_on_each_rank(llama, fake_nccl):
    async with workers(llama, prefill_flags=DP2, **DP2) as pair:
        for replica in range(2):
            assert await handed_off(Pair(pair.prefill, pair.decode, replica), llama, seed=replica)
        expected = pair.decode.status.kv_bytes_received + 4  # one byte connects each pair
        await eventually(lambda: fake_nccl.sent_bytes == expected)
    comms = fake_nccl.comms.values()
    assert sorted((comm.rank, comm.size) for comm in comms) == [(rank, 4) for rank in range(4)]
    assert all(comm.is_aborted for comm in comms)


def test_the_gpu_check_connects_and_aborts_a_single_rank(fake_nccl):
    check_binding()
    assert [(comm.size, comm.is_aborted) for comm in fake_nccl.comms.values()] == [(1, True)]
    assert nccl.version() == 22809


async def test_an_nccl_error_costs_only_the_link(llama, fake_nccl):
    async with workers(llama) as pair:
        assert await handed_off(pair, llama)
        first = list(fake_nccl.comms.values())
        next(comm for comm in first if comm.rank == 1).error = REMOTE_ERROR
        assert not await handed_off(pair, llama, seed=1)
        assert await refusal(pair)
        await until_trusted(pair)
        assert await handed_off(pair, llama, seed=2)
        assert all(comm.is_aborted for comm in first)


async def test_pages_that_arrive_during_a_recorded_step_are_not_part_of_its_replays(
    llama, held_chunks, monkeypatch
):
    """A replay would write them again, when they may be another request's."""
    async with workers(llama, kv_transfer="host") as pair:
        rank, received_while_recording = pair.decode.ranks[0], []
        record = rank.cache.ops.record

        def record_as_pages_arrive(function):
            held_chunks.release()
            wait_for(lambda: rank.handoff.inbox.received_bytes)
            recording = record(function)
            received_while_recording.append(rank.handoff.pages_in_place())
            return recording

        asking = asyncio.create_task(handed_off(pair, llama))
        await eventually(lambda: held_chunks and not pair.decode.engine.connector.links.has_work)
        monkeypatch.setattr(rank.cache.ops, "record", record_as_pages_arrive)
        await pair.generate(generation(random_prompt(1), 5))
        assert received_while_recording[0] == {0: 0}
        assert await asking
