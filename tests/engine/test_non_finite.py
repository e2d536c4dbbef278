"""NaN or infinity fails the request that computed it, and no other."""

import asyncio
from math import inf, nan

import grpc
import pytest
import torch

from baton_core.generation import Sampling
from baton_engine.speculation.ngram import NgramProposer
from baton_kernels.reference import Ops
from tests.gateway.harness import MODEL, gateway
from tests.support.checkpoints import RECALL, VOCAB, random_prompt
from tests.support.damage import BAD, damaged
from tests.support.oracle import oracle
from tests.support.workers import Worker, fill_with_nan, generation, settings_for, workers

EAGLE = {"speculative_algorithm": "EAGLE"}
NGRAM = {"speculative_algorithm": "NGRAM"}
AVOIDING = {0: -100, BAD: -100}


def innocent(prompt, max_tokens=12):
    return generation(prompt, max_tokens, Sampling(temperature=0, logit_bias=AVOIDING))


async def assert_fails(pair, request):
    with pytest.raises(grpc.aio.AioRpcError, match="NaN or infinity") as failure:
        await pair.generate(request)
    assert failure.value.code() is grpc.StatusCode.DATA_LOSS


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", {}),
        ("llama", {"prefill_workers": 0, "ops": Ops(torch.float32)}),
        ("llama", {"prefill_workers": 0, "as_on_gpu": True, **NGRAM}),
        ("v32", {"as_on_gpu": True, **EAGLE}),
        ("v32", {"prefill_tp_size": 2, "attn_cp_size": 2}),
        ("v32", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
    ],
)
async def test_others_in_the_batch_and_later_users_of_its_pages_get_their_answers(
    model, flags, request, tmp_path, caplog
):
    sound = request.getfixturevalue(model)
    folder = damaged(sound, tmp_path)
    # In one chunk with the bad token, these tokens' pages turn to NaN too.
    prefix = random_prompt(13)
    failing = [
        generation([*prefix, BAD, *random_prompt(20)]),
        generation([*prefix, BAD, 5], prompt_logprobs=2),
        generation([5, BAD], sampling=Sampling(top_k=9, top_p=0.9, presence_penalty=1)),
        generation(random_prompt(6), sampling=Sampling(logit_bias={BAD: 100})),  # in mid-output
    ]
    bystander, later = innocent(random_prompt(7), 30), innocent([*prefix, 5, 6])
    async with workers(folder, chunked_prefill_size=16, max_total_tokens=96, **flags) as pair:
        await assert_fails(pair, failing[0])
        oracle(sound).check(later.prompt, await pair.generate(later))
        reply, *_ = await asyncio.gather(
            pair.generate(bystander), *(assert_fails(pair, each) for each in failing)
        )
        oracle(sound).check(bystander.prompt, reply)
        filling = innocent(random_prompt(80))
        oracle(sound).check(filling.prompt, await pair.generate(filling))
    logged = [record for record in caplog.records if record.levelname == "ERROR"]
    assert len(logged) >= 5 and all("NaN or infinity" in r.getMessage() for r in logged)


@pytest.mark.parametrize("value", [nan, inf, -inf])
async def test_one_bad_logit_fails_a_request_that_would_not_have_sampled_it(llama, tmp_path, value):
    folder = damaged(llama, tmp_path, "lm_head.weight", [VOCAB - 1], value)
    async with workers(folder, prefill_workers=0) as pair:
        await assert_fails(pair, generation([5, 6], logprobs=None))
        await assert_fails(pair, generation([5, 6], sampling=Sampling(seed=1), logprobs=None))


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
@pytest.mark.parametrize("where", ["prefill", "decode"])
async def test_cached_pages_that_have_gone_bad_leave_the_cache(v32, where, cache):
    """A decode worker computes the prompt itself, so a prefill worker's fault fails nobody."""
    request = generation(random_prompt(22), 1)

    async def generate_on_an_empty_decode_cache():
        (pool,) = pair.decode.engine.schedulers[0].kv.pools
        pool.release(pool.acquire(pool.size))
        return await pair.generate(request)

    async with workers(v32, kv_cache_dtype=cache, max_total_tokens=32) as pair:
        expected = await pair.generate(request)
        fill_with_nan(getattr(pair, where).ranks[0].cache)
        if where == "decode":
            await assert_fails(pair, request)
        else:
            reply = await generate_on_an_empty_decode_cache()
            assert (reply.logprobs, reply.stats.handed_off_tokens) == (expected.logprobs, 0)
        again = pair.generate(request) if where == "decode" else generate_on_an_empty_decode_cache()
        reply = await again
    assert (reply.logprobs, reply.stats.handed_off_tokens) == (expected.logprobs, 21)


@pytest.mark.parametrize("as_on_gpu", [False, True])
async def test_a_bad_draft_changes_no_answer(llama, tmp_path, monkeypatch, as_on_gpu):
    monkeypatch.setattr(NgramProposer, "propose_on_host", lambda *_: [7, BAD])
    request = innocent(random_prompt(9))
    async with workers(damaged(llama, tmp_path), as_on_gpu=as_on_gpu, **NGRAM) as pair:
        oracle(llama).check(request.prompt, await pair.generate(request))
        assert pair.decode.status.preemptions == 1


async def test_a_bad_draft_layer_changes_no_answer(v32, tmp_path):
    last = oracle(v32)._model.config.num_hidden_layers
    folder = damaged(v32, tmp_path, f"model.layers.{last}.eh_proj.weight")
    request = generation(random_prompt(9), 12, Sampling(seed=1))
    async with workers(folder, as_on_gpu=True, **EAGLE) as pair:
        oracle(v32).check(request.prompt, await pair.generate(request))
        assert pair.decode.status.draft_tokens and not pair.decode.status.accepted_tokens


async def test_a_gateway_answers_500_and_asks_no_second_worker(tmp_path, caplog):
    folder = damaged(RECALL, tmp_path, rows=[500])
    settings = settings_for(folder, served_model_name=MODEL)
    async with (
        Worker(settings, "decode") as first,
        Worker(settings, "decode") as second,
        gateway(first, second) as http,
    ):
        failed = await http.post("/v1/completions", json={"prompt": [5, 500], "logprobs": 1})
        served = await http.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 1})
    assert (failed.status_code, served.status_code) == (500, 200)
    assert "NaN or infinity" in failed.json()["error"]["message"]
    assert [record.name for record in caplog.records].count("baton_engine.worker.engine") == 1
