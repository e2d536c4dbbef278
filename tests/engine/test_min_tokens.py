"""`min_tokens` holds the stop tokens back, and gives the same tokens in every configuration."""

import asyncio
from dataclasses import replace

import grpc
import pytest
import torch
from tokenizers import Tokenizer

from baton_core.generation import FinishReason, Sampling
from tests.gateway.harness import gateway
from tests.mesh.local import Brake, started
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.oracle import oracle
from tests.support.workers import generation, workers

EAGLE = {"speculative_algorithm": "EAGLE"}
STOP = 8
END = 1  # of the trained model


def eager_to_stop(min_tokens):
    """The bias would end it at once. Noise or repetition gets its drafts accepted."""
    noisy = Sampling(temperature=5, logit_bias={STOP: 100}, seed=min_tokens)
    repetitive = Sampling(logit_bias={STOP: 100, 7: 20, 9: 20}, seed=min_tokens)
    return generation(
        random_prompt(9, min_tokens),
        40,
        repetitive if min_tokens % 2 else noisy,
        stop_tokens=frozenset([STOP]),
        min_tokens=min_tokens,
    )


async def test_greedy_output_is_what_transformers_generates(llama):
    prompt = random_prompt(20)
    async with workers(llama, prefill_workers=0) as pair:
        free = await pair.generate(generation(prompt, 30))
        request = generation(prompt, 30, stop_tokens=frozenset(free.tokens[2:12]), min_tokens=9)
        reply = await pair.generate(request)
    wanted = oracle(llama)._model.generate(
        torch.tensor([prompt]),
        max_new_tokens=30,
        min_new_tokens=9,
        eos_token_id=list(request.stop_tokens),
    )
    assert prompt + reply.tokens == wanted[0].tolist()
    assert len(reply.tokens) > 9 and reply.tokens[:9] != free.tokens[:9]
    oracle(llama).check(prompt, reply)  # reported before any token is held back


@pytest.mark.parametrize(
    "flags",
    [
        {"as_on_gpu": True, "tp_size": 2},
        {"speculative_algorithm": "NGRAM", "as_on_gpu": True},
        EAGLE,
        {"as_on_gpu": True, "max_total_tokens": 64, **EAGLE},
    ],
)
async def test_the_stop_comes_exactly_when_it_is_allowed(v32, flags):
    requests = [eager_to_stop(count) for count in (0, 1, 2, 21, 22, 23, 24)]
    async with workers(v32, prefill_workers=0) as pair:
        expected = await pair.generate_all(requests)
    async with workers(v32, prefill_workers=0, max_running_requests=4, **flags) as pair:
        replies = await pair.generate_all(requests)
        status = pair.decode.status
    for request, reply, wanted in zip(requests, replies, expected, strict=True):
        assert reply.tokens == wanted.tokens
        assert reply.tokens.index(STOP) == request.min_tokens
    assert (status.accepted_tokens > 0) == ("speculative_algorithm" in flags)
    assert (status.preemptions > 0) == ("max_total_tokens" in flags)


async def test_tokens_from_another_worker_count(v32):
    request = eager_to_stop(6)
    async with workers(v32, prefill_workers=0) as pair:
        whole = (await pair.generate(request)).tokens
        for done in (3, 5, 6):
            rest = await pair.generate(replace(request, output=tuple(whole[:done])))
            assert rest.tokens == whole[done:]


async def test_an_output_may_be_held_to_max_tokens_but_no_further(v32):
    async with workers(v32, prefill_workers=0) as pair:
        reply = await pair.generate(eager_to_stop(40))
        with pytest.raises(grpc.aio.AioRpcError, match="min_tokens must be between 0 and 40"):
            await pair.generate(eager_to_stop(41))
    assert (len(reply.tokens), reply.finish_reason) == (40, FinishReason.LENGTH)


async def test_a_grammar_goes_on_while_it_can_and_ends_when_it_must():
    tokenizer = Tokenizer.from_file(str(RECALL / "tokenizer.json"))
    digit = tokenizer.token_to_id("7")

    async def output(pattern, min_tokens, stop=END):
        sampling = Sampling(temperature=0, logit_bias={stop: 100})
        request = generation([5, 6], 20, sampling, grammar=f"start: /{pattern}/")
        request = replace(request, stop_tokens=frozenset([END, stop]), min_tokens=min_tokens)
        reply = await pair.generate(request)
        assert reply.finish_reason is FinishReason.STOP
        return reply.tokens

    async with workers(RECALL, prefill_workers=0, **EAGLE) as pair:
        assert (await output("[a-z]+", 0))[1:] == [END]
        assert (await output("[a-z]+", 5))[5:] == [END]
        assert tokenizer.decode(await output("7{1,3}", 10)) == "777"
        assert await output("7[a-z]+", 10, stop=digit) == [digit]


async def test_a_reply_that_moves_to_another_worker_stops_where_it_would_have():
    body = {"prompt": "Go", "seed": 7, "temperature": 2, "logit_bias": {END: 100}}
    body |= {"min_tokens": 20, "max_tokens": 40, "return_token_ids": True, "baton": {}}

    async def choice():
        return (await http.post("/v1/completions", json=body)).json()["choices"][0]

    async with started("decode", "decode", **EAGLE) as decoders, gateway(*decoders) as http:
        undisturbed = await choice()
        brake = Brake(decoders, 10)
        asking = asyncio.create_task(choice())
        await (await brake.stopped).stop()
        moved = await asking
    assert moved["baton"]["failovers"] == 1
    assert moved["token_ids"] == undisturbed["token_ids"]
    assert moved["token_ids"].index(END) == 20
