import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from baton_core.generation import FinishReason, Sampling
from baton_engine.distributed.devices import CPU
from baton_engine.scheduling.plan import SampleSpec, Segment
from baton_engine.step.logits import LogitsProcessor, mask_logits_
from baton_engine.step.requests import SamplingParams
from baton_kernels.backends import select_ops
from tests.support.checkpoints import random_prompt
from tests.support.oracle import oracle
from tests.support.workers import generation, workers

LOGITS = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2
SAMPLES = 20_000


def process_(logits, processor, drafts):
    segment = Segment(0, [0, *drafts], 0, drafts=len(drafts))
    tokens = torch.tensor(segment.tokens, dtype=torch.int32)
    processor.process_logits_(logits, tokens, torch.arange(len(logits)), segment)


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 2.5}, []),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.8, "temperature": 1.5}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        ({"top_k": 9, "top_p": 0.9}, [TopKLogitsWarper(9), TopPLogitsWarper(0.9)]),
    ],
)
def test_tokens_follow_the_distribution_that_transformers_samples(settings, warpers, vary):
    scores = LOGITS / settings.get("temperature", 1)
    for warper in warpers:
        scores = warper(None, scores)
    wanted = scores.softmax(-1)[0]
    seeds, positions = range(SAMPLES), torch.zeros(SAMPLES).int()
    if vary == "position":
        seeds, positions = [0] * SAMPLES, torch.arange(SAMPLES)
    params = SamplingParams.of([Sampling(seed=seed, **settings) for seed in seeds], CPU)
    ops = select_ops(torch.float32, CPU, 1)
    counts = ops.sample(LOGITS.repeat(SAMPLES, 1), params.at(positions)).bincount(minlength=30)
    assert not counts[wanted == 0].any()
    assert ((counts - SAMPLES * wanted).abs() <= 4.5 * (SAMPLES * wanted).sqrt() + 1e-9).all()


def test_penalties_count_the_drafts_before_each_row():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={1: -3})
    logits = torch.zeros(3, 4)
    processor = LogitsProcessor(SampleSpec(0, sampling, prompt=[0], output=[2, 2]), 4, CPU)
    process_(logits, processor, drafts=[2, 3])
    assert logits.tolist() == [[0, -3, -1, 0], [0, -3, -1.25, 0], [0, -3, -1.25, -0.75]]

    processor.penalties.count_(torch.tensor([2, 0, 3]), accepted=torch.tensor(1))
    logits = torch.zeros(1, 4)
    process_(logits, processor, drafts=[])
    assert logits.tolist() == [[-0.75, -3, -1.25, 0]]  # the rejected draft is not counted


def test_the_repetition_penalty_is_that_of_transformers():
    logits = LOGITS.clone()
    spec = SampleSpec(0, Sampling(repetition_penalty=1.7), prompt=[0, 1, 1, 2], output=[5, 6])
    process_(logits, LogitsProcessor(spec, 30, CPU), drafts=[])
    seen = torch.tensor([[0, 1, 1, 2, 5, 6]])
    assert torch.equal(logits, RepetitionPenaltyLogitsProcessor(1.7)(seen, LOGITS))


def test_a_grammar_mask_applies_to_its_own_row():
    logits = torch.zeros(2, 10)
    mask_logits_(logits, [b"\x01\x02\0\0", b"\x80\0\0\0"])
    assert logits.isfinite().nonzero().tolist() == [[0, 0], [0, 9], [1, 7]]


async def test_greedy_output_is_what_transformers_generates_with_a_repetition_penalty(llama):
    prompt = random_prompt(20)
    wanted = oracle(llama)._model.generate(
        torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.5, eos_token_id=None
    )
    async with workers(llama, speculative_algorithm="NGRAM") as pair:
        sampling = Sampling(temperature=0, repetition_penalty=1.5)
        reply = await pair.generate(generation(prompt, 30, sampling))
    assert prompt + reply.tokens == wanted[0].tolist()
    oracle(llama).check(prompt, reply)  # reported before the penalty


async def test_a_seed_repeats_its_tokens_and_a_stop_token_ends_them(llama):
    def seeded(seed, **options):
        return generation(random_prompt(5), 12, Sampling(seed=seed), **options)

    async with workers(llama) as pair:
        first, again, other = await pair.generate_all([seeded(1), seeded(1), seeded(2)])
        stopped = await pair.generate(seeded(1, stop_tokens=frozenset([first.tokens[4]])))
    assert first.tokens == again.tokens != other.tokens
    assert (first.finish_reason, stopped.finish_reason) == (FinishReason.LENGTH, FinishReason.STOP)
    assert stopped.tokens == first.tokens[:5]


async def test_prompt_tokens_have_the_ranks_that_transformers_gives_them(llama):
    prompt = random_prompt(30)
    async with workers(llama) as pair:
        reply = await pair.generate(generation(prompt, 1, prompt_logprobs=0))
    order = oracle(llama).logits(prompt).argsort(descending=True).tolist()
    wanted = [1 + row.index(token) for row, token in zip(order, prompt[1:], strict=False)]
    assert [entry.rank for entry in reply.prompt_logprobs] == wanted
