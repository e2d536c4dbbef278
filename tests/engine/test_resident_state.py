"""The ranks keep each request's state, so a steady plan is small and steps overlap regardless."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import msgpack

from baton_core.generation import FinishReason, Sampling
from baton_decode.grammars.matchers import ProcessMatcher
from baton_engine.scheduling.plan import GrammarMasks
from baton_engine.worker import grammars
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.waiting import eventually
from tests.support.workers import generation, workers
from tools.bench.planning import SteadyBatch

EAGLE = {"speculative_algorithm": "EAGLE"}
PENALISED = Sampling(seed=1, temperature=2, frequency_penalty=1, repetition_penalty=1.3)
DIGITS = "start: /[0-9]{40}/"


def constrained(seed=0, max_tokens=60, **sampling):
    return generation([5, 6], max_tokens, Sampling(seed=seed, **sampling), grammar=DIGITS)


def test_a_steady_plan_is_small_whatever_the_context():
    sizes = {}
    for context in (1024, 32_768):
        batch = SteadyBatch(requests=256, context=context)
        sizes[context] = max(len(msgpack.encode(batch.step())) for _ in range(20))
    assert sizes[32_768] < 16_000
    assert sizes[32_768] < sizes[1024] + 3 * 256  # the numbers of pages and positions are longer


@pytest.mark.parametrize("flags", [{}, EAGLE, {"tp_size": 2, **EAGLE}])
async def test_penalties_and_grammars_leave_overlap_on_and_change_no_token(flags, monkeypatch):
    monkeypatch.setattr(grammars, "MASK_WAIT_SECONDS", 60)  # if the CPU is busy
    requests = [
        generation(random_prompt(9), 40, PENALISED),
        constrained(),
        constrained(seed=2, presence_penalty=2),
        constrained(seed=3, max_tokens=9),
    ]
    async with workers(RECALL, prefill_workers=0) as pair:
        expected = [await pair.generate(request) for request in requests]
    async with workers(RECALL, prefill_workers=0, as_on_gpu=True, **flags) as pair:
        replies = await pair.generate_together(requests)
    for reply, wanted in zip(replies, expected, strict=True):
        assert (reply.tokens, reply.logprobs) == (wanted.tokens, wanted.logprobs)
    reasons = [reply.finish_reason for reply in replies[1:]]
    assert reasons == [FinishReason.STOP, FinishReason.STOP, FinishReason.LENGTH]

    computing = [plan for plan in pair.decode.plans if plan.computes]
    assert all(plan.overlaps for plan in computing)
    masked = [plan.replicas[0].segments for plan in computing if plan.awaits_masks]
    assert sum(all(each.is_carried for each in segments) for segments in masked) > 3


async def test_a_mask_is_made_while_the_model_runs(monkeypatch):
    """Each mask here waits for the forward pass that it belongs to, and not the other way round."""
    advance = ProcessMatcher.advance

    async def advance_late(matcher, tokens, drafts):
        if tokens and drafts is not None:
            masks_sent = sum(isinstance(each, GrammarMasks) for each in pair.decode.commands)
            await eventually(lambda: sum(p.awaits_masks for p in pair.decode.plans) > masks_sent)
        return await advance(matcher, tokens, drafts)

    async with workers(RECALL, prefill_workers=0) as pair:
        expected = await pair.generate(constrained())
        monkeypatch.setattr(grammars, "MASK_WAIT_SECONDS", 60)
        monkeypatch.setattr(ProcessMatcher, "advance", advance_late)
        assert (await pair.generate(constrained())).tokens == expected.tokens


@pytest.mark.parametrize(
    "flags", [{}, {"as_on_gpu": True, **EAGLE}, {"speculative_algorithm": "NGRAM"}]
)
async def test_a_late_mask_holds_up_no_other_request_and_changes_no_token(flags, monkeypatch):
    advance, may_advance = ProcessMatcher.advance, asyncio.Event()

    async def advance_when_allowed(matcher, tokens, drafts):
        if tokens:
            await may_advance.wait()
        return await advance(matcher, tokens, drafts)

    request = replace(constrained(), sampling=PENALISED)
    async with workers(RECALL, prefill_workers=0, **flags) as pair:
        expected = await pair.generate(request)
        await pair.until_idle()
        monkeypatch.setattr(ProcessMatcher, "advance", advance_when_allowed)
        held_up = asyncio.create_task(pair.generate(request))
        active = pair.decode.engine.schedulers[0].active
        await eventually(lambda: active and active[0].grammar.is_slow)  # it has lost one step
        pair.decode.commands.clear()
        assert len((await pair.generate(generation([7, 8], 30))).tokens) == 30
        assert not any(plan.awaits_masks for plan in pair.decode.plans) and not held_up.done()
        may_advance.set()
        reply = await held_up
    assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
