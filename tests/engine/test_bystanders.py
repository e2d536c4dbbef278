"""A long or bulky request leaves a worker's other requests their steps."""

import asyncio
import threading
import time

import grpc
import pytest

from baton_core.generation import Delta, Sampling
from baton_core.wire import delta_from_wire, request_to_wire
from baton_engine.worker.pacing import Pacer
from baton_proto.v1.decode_pb2_grpc import DecodeStub
from tests.support.checkpoints import random_prompt, write_with_transformers
from tests.support.oracle import oracle
from tests.support.waiting import eventually
from tests.support.workers import generation, workers

ROOMY = {"max_total_tokens": 32768, "page_size": 16}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its prompts cost next to nothing, since only sampled rows attend in the last layer."""
    folder = tmp_path_factory.mktemp("one_layer")
    return write_with_transformers(
        folder, "llama", num_hidden_layers=1, max_position_embeddings=32768
    )


class CountedSteps:
    """Counts the steps that compute a prompt of over 10,000 tokens, and runs only those allowed."""

    def __init__(self, worker):
        self.begun, self._permits = 0, threading.Semaphore(0)
        self._scheduler = worker.engine.schedulers[0]
        self._handoff = worker.ranks[0].handoff
        worker.before_step = self._count

    def allow(self, steps):
        self._permits.release(steps)

    def _count(self, plan):
        rows = {each.request_row for each in self._scheduler.active if len(each.tokens) > 10_000}
        if any(segment.request_row in rows for segment in plan.replicas[0].segments):
            self.begun += 1
            deadline = time.monotonic() + 60
            while not self._permits.acquire(timeout=0.01):
                assert time.monotonic() < deadline
                self._handoff.poll()  # as a long step does after each of its layers


@pytest.mark.parametrize("chunk", [512, 2048])
@pytest.mark.parametrize("prefill_workers", [0, 1])
async def test_a_short_prompt_passes_a_long_one_within_three_of_its_steps(
    one_layer, prefill_workers, chunk
):
    long, short = generation(random_prompt(20_000), 1), generation(random_prompt(300), 1)
    flags = {"prefill_workers": prefill_workers, "chunked_prefill_size": chunk, **ROOMY}
    async with workers(one_layer, disable_radix_cache=True, **flags) as pair:
        computing = pair.prefill or pair.decode
        steps = CountedSteps(computing)
        long_reply = asyncio.create_task(pair.generate(long))
        await eventually(lambda: steps.begun)
        short_reply = asyncio.create_task(pair.generate(short))
        await eventually(lambda: computing.engine.request_count == 2)
        steps.allow(3)  # the one under way counts
        await eventually(short_reply.done, seconds=30)
        steps.allow(1000)
        shared_reply, shared_steps = await long_reply, steps.begun
        assert await pair.generate(long) == shared_reply
        steps_alone = steps.begun - shared_steps
    assert shared_steps <= 1.1 * steps_alone
    assert (await short_reply).stats.handed_off_tokens == 299 * prefill_workers
    oracle(one_layer).check(short.prompt, await short_reply)


async def test_the_ranks_keep_each_request_its_own_tables_as_the_batch_changes(llama):
    def biased(token, max_tokens):
        bias = dict.fromkeys(range(3, 500), -100) | {token: 100}
        return generation([5, 6], max_tokens, Sampling(logit_bias=bias, repetition_penalty=1.1))

    lengths = {10: 3, 11: 30, 12: 9, 13: 20, 14: 25, 15: 5}
    flags = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "max_running_requests": 4}
    async with workers(llama, prefill_workers=0, **flags) as pair:
        replies = await pair.generate_all([biased(*each) for each in lengths.items()])
    assert [reply.tokens for reply in replies] == [[token] * n for token, n in lengths.items()]


async def test_log_probabilities_come_whole_in_messages_of_a_bounded_size(one_layer):
    request = generation(random_prompt(2500), 1100, logprobs=20, prompt_logprobs=20)
    async with workers(one_layer, **ROOMY) as pair:
        call = pair.call(request)
        await call.initial_metadata()
        await eventually(lambda: pair.decode.status.kv_bytes_received)
        await pair.until_idle()  # so the reader is as far behind as it can be
        deltas = [delta_from_wire(message) async for message in call]
    whole = Delta()
    for delta in deltas:
        assert len(delta.logprobs) + len(delta.prompt_logprobs) <= 1024
        assert bool(delta.finish_reason) == (delta is deltas[-1])
        whole.extend(delta)
    assert (len(whole.prompt_logprobs), len(whole.tokens)) == (2499, 1100)
    oracle(one_layer).check(request.prompt, whole)


async def test_a_message_of_millions_of_token_ids_is_refused_unread(llama):
    message = request_to_wire(generation([5]))
    message.stop_tokens.extend([1] * 2_000_000)
    async with workers(llama, prefill_workers=0) as pair:
        metadata = pair.decode.endpoint.trust.metadata
        with pytest.raises(grpc.aio.AioRpcError, match="may hold 1050624 token ids") as refusal:
            await DecodeStub(pair.decode.channel).Generate(message, metadata=metadata).read()
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT


async def test_bulky_work_takes_turns_and_small_work_does_not_wait_for_it():
    pacer, done = Pacer(), []

    async def work(name, items):
        await pacer.wait_turn(items)
        done.append(name)

    bulky = [asyncio.create_task(work(name, 50_000)) for name in "abcd"]
    await asyncio.create_task(work("small", 300))
    assert done == ["a", "small"]
    bulky.pop(1).cancel()
    await asyncio.gather(*bulky)
    assert done == ["a", "small", "c", "d"]
