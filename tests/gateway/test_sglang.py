"""SGLang's /generate. tests/release/test_sglang.py runs SGLang's own clients."""

from dataclasses import replace
from itertools import pairwise

import pytest

from baton_core.generation import RequestStats, Sampling
from baton_gateway import limits
from tests.gateway.harness import (
    CONTEXT,
    EOS,
    TOKENIZER,
    V32,
    encode,
    frames,
    gateway,
    score,
)

IDS = [400, 401, 402, 403]


async def generate(http, **body):
    reply = await http.post("/generate", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def stream(http, **body):
    reply = await http.post("/generate", json=body | {"stream": True})
    assert reply.text.endswith("data: [DONE]\n\n")
    return frames(reply)


def scored(token):
    return [score(token, 0).logprob, token, None]


async def test_one_prompt_gets_one_object(http, worker):
    reply = await generate(http, text="Hello", rid="a", priority=1, cache_salt="b", extra_key="c")
    tokens = [*encode(worker.script), EOS]
    assert (reply["text"], reply["output_ids"]) == (worker.script, tokens)
    assert worker.prompt.endswith("Hello")
    meta_info = reply["meta_info"]
    assert meta_info.pop("id") and meta_info.pop("e2e_latency") > 0
    assert meta_info == {
        "finish_reason": {"type": "stop", "matched": EOS},
        "prompt_tokens": len(worker.requests[-1].prompt),
        "completion_tokens": len(tokens),
        "cached_tokens": 1,
        "weight_version": "default",
    }


async def test_the_defaults_are_sglangs_and_not_the_checkpoints(worker, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(V32 / name)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 7}')
    async with gateway(worker, model_path=str(tmp_path)) as http:
        await http.post("/v1/completions", json={"prompt": IDS})
        await generate(http, input_ids=IDS)
    theirs, ours = worker.requests
    assert theirs.sampling.top_k == 7
    assert (replace(ours.sampling, seed=0), ours.max_tokens) == (Sampling(), 128)


async def test_sampling_params_reach_the_worker(http, worker):
    same = {"temperature": 0.5, "top_k": 3, "top_p": 0.75, "min_p": 0.25}
    same |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5}
    params = same | {"sampling_seed": 9, "logit_bias": {"5": 2}, "stop_token_ids": [7]}
    params |= {"max_new_tokens": 20, "min_new_tokens": 2, "regex": "", "stop_regex": None}
    await generate(http, input_ids=IDS, sampling_params=params)
    [request] = worker.requests
    assert request.sampling == Sampling(**same, seed=9, logit_bias={5: 2})
    assert (request.prompt, request.max_tokens, request.min_tokens) == (IDS, 20, 2)
    assert (request.stop_tokens, request.grammar) == ({7, EOS}, None)

    await generate(
        http, input_ids=IDS, sampling_params=params | {"ignore_eos": True, "max_new_tokens": 2}
    )
    assert worker.requests[-1].stop_tokens == set()


async def test_only_a_stated_limit_can_overflow_the_context(http, worker):
    long = [400] * (CONTEXT - 50)
    await generate(http, input_ids=long)
    await generate(http, input_ids=IDS, sampling_params={"max_new_tokens": None})
    assert [request.max_tokens for request in worker.requests] == [50, CONTEXT - len(IDS)]
    body = {"input_ids": long, "sampling_params": {"max_new_tokens": 128}}
    error = (await http.post("/generate", json=body)).json()["error"]
    assert error["param"] == "sampling_params.max_new_tokens"


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": "there"}, "Hi ", {"type": "stop", "matched": "there"}),
        ({"stop": ["there"], "no_stop_trim": True}, "Hi there", None),
        ({"max_new_tokens": 0}, "", {"type": "length", "length": 0}),
        (
            {"max_new_tokens": 1},
            TOKENIZER.decode(encode("Hi")[:1]),
            {"type": "length", "length": 1},
        ),
        ({"skip_special_tokens": False}, "Hi there.", None),
        ({"no_stop_trim": True}, "Hi there.", None),
        (
            {"no_stop_trim": True, "skip_special_tokens": False},
            "Hi there.<｜end▁of▁sentence｜>",
            None,
        ),
    ],
)
async def test_a_reply_ends_as_in_sglang(http, params, text, reason):
    reply = await generate(http, text="Hello", sampling_params=params)
    assert reply["text"] == text
    assert reason in (None, reply["meta_info"]["finish_reason"])


async def test_a_batch_gives_a_list_prompt_by_prompt(http, worker):
    worker.script = lambda request: request.prompt[-1:]
    replies = await generate(http, input_ids=[[400], [401], [400]], sampling_params={"n": 2})
    assert [each["output_ids"][0] for each in replies] == [400, 400, 401, 401, 400, 400]
    assert len({each["meta_info"]["id"] for each in replies}) == 6
    assert len({request.sampling.seed for request in worker.requests}) == 6
    assert len(await generate(http, text=["Hello"])) == 1
    assert len(await generate(http, text="Hello", sampling_params={"n": 3})) == 3


async def test_each_prompt_of_a_batch_may_have_its_own_options(http, worker):
    params = [{"max_new_tokens": 1}, {"regex": "Hi.*", "stop": "."}, {"json_schema": "{}"}]
    first, second, third = await generate(
        http,
        input_ids=[IDS[:2], IDS[:3], IDS],
        sampling_params=params,
        return_logprob=[False, True, True],
        top_logprobs_num=[3, 1, 2],
        logprob_start_len=[0, -1, 2],
    )
    grammars = {len(request.prompt): request.grammar for request in worker.requests}
    assert grammars[2] is None and "Hi" in grammars[3] and "json" in grammars[4]
    assert (len(first["output_ids"]), second["text"]) == (1, "Hi there")
    assert "output_token_logprobs" not in first["meta_info"]
    assert second["meta_info"]["input_token_logprobs"] == []
    assert len(second["meta_info"]["output_top_logprobs"][0]) == 1
    assert third["meta_info"]["input_top_logprobs"] == [
        None,
        [[-0.5, 100, None], [-0.5, 101, None]],
    ]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (-1, []),
        (0, [[None, 400, None], scored(401), scored(402), scored(403)]),
        (2, [[None, 402, None], scored(403)]),
        (4, []),
    ],
)
async def test_log_probabilities_start_where_they_are_asked_to(http, worker, start, expected):
    body = {"input_ids": IDS, "return_logprob": True, "logprob_start_len": start}
    for reply in await generate(http, **body, sampling_params={"n": 2}):
        assert reply["meta_info"]["input_token_logprobs"] == expected
        assert reply["meta_info"]["output_token_logprobs"] == list(map(scored, reply["output_ids"]))
        assert "output_top_logprobs" not in reply["meta_info"]
    assert (worker.requests[0].prompt_logprobs is None) == (start == -1)


async def test_tokens_come_with_their_text_if_asked(http, worker):
    body = {"return_logprob": True, "top_logprobs_num": 1, "return_text_in_logprobs": True}
    reply = await generate(http, input_ids=IDS, return_prompt_token_ids=True, **body)
    texts = [text for _, _, text in reply["meta_info"]["output_token_logprobs"]]
    assert "".join(texts[:-1]) == worker.script and reply["prompt_token_ids"] == IDS
    assert reply["meta_info"]["output_top_logprobs"][0] == [[-0.5, 100, TOKENIZER.decode([100])]]


async def test_every_frame_holds_the_reply_so_far(http, worker):
    worker.script = "One, two, three: é🚀."
    body = {"input_ids": IDS, "return_logprob": True, "logprob_start_len": 0}
    whole = await generate(http, **body)
    *earlier, last = received = await stream(http, **body)
    assert earlier and all(frame["meta_info"]["finish_reason"] is None for frame in earlier)
    for frame in received:
        count = frame["meta_info"]["completion_tokens"]
        assert whole["text"].startswith(frame["text"]) and "index" not in frame
        assert frame["output_ids"] == whole["output_ids"][:count]
        assert frame["meta_info"]["output_token_logprobs"] == list(map(scored, frame["output_ids"]))
        assert frame["meta_info"]["cached_tokens"] == 1
    varying = {"id": None, "e2e_latency": None}
    assert last["text"] == whole["text"] == worker.script
    assert last["meta_info"] | varying == whole["meta_info"] | varying


async def test_the_frames_of_a_batch_have_an_index(http, worker):
    worker.script = lambda request: request.prompt * 3
    received = await stream(http, input_ids=[[400], [401]])
    latest = {frame["index"]: frame["output_ids"] for frame in received}
    assert latest == {0: [400] * 3 + [EOS], 1: [401] * 3 + [EOS]}


@pytest.mark.parametrize(
    "body",
    [
        {"input_ids": IDS, "sampling_params": {"stream_interval": 10}},
        {"input_ids": [400] * 2000, "logprob_start_len": 0, "top_logprobs_num": 20},
    ],
    ids=["as asked", "when they are large"],
)
async def test_frames_are_spaced_out(http, worker, body):
    worker.script = [400] * 40
    received = await stream(http, return_logprob=True, **body)
    counts = [frame["meta_info"]["completion_tokens"] for frame in received]
    assert counts[-1] == 41
    assert all(after - before >= 10 for before, after in pairwise(counts[:-1]))


async def test_a_failed_stream_ends_with_an_error(http, worker):
    worker.fail_after = 2
    *_, last = await stream(http, text="Hello")
    assert "decode-0" in last["error"]["message"]


async def test_a_stream_may_hold_only_so_many_log_probabilities(http, monkeypatch):
    monkeypatch.setattr(limits, "HELD_LOGPROBS", 3)
    body = {"text": "Hello", "return_logprob": True, "top_logprobs_num": 1, "stream": True}
    assert "above the limit of 3" in (await http.post("/generate", json=body)).text


async def test_speculation_is_reported(http, worker, monkeypatch):
    stats = RequestStats(draft_tokens=12, accepted_tokens=6, verify_steps=4)
    deltas = worker._deltas

    def with_stats(request):
        return ((sent, replace(delta, stats=stats)) for sent, delta in deltas(request))

    monkeypatch.setattr(worker, "_deltas", with_stats)
    meta_info = (await generate(http, text="Hello"))["meta_info"]
    assert (meta_info["spec_accept_length"], meta_info["spec_accept_rate"]) == (2.5, 0.5)
    assert (meta_info["spec_verify_ct"], meta_info["spec_num_correct_drafts"]) == (4, 6)


async def test_a_session_id_names_a_session(http):
    await generate(http, text="Hello", session_id="mine")
    assert (await http.get("/v1/sessions/mine")).json()["turns"] == 1


async def test_no_logs_keeps_a_body_out_of_the_log(worker, caplog):
    caplog.set_level("INFO", "baton_gateway")
    async with gateway(worker, log_requests=True) as http:
        await generate(http, text="Private", no_logs=True)
        await generate(http, text="Public")
    logged = str([getattr(record, "fields", None) for record in caplog.records])
    assert "Public" in logged and "Private" not in logged


def sampled(**params):
    return {"sampling_params": params}


REFUSED = [
    ({"input_ids": None}, "text"),
    ({"text": "Hello"}, "text"),
    ({"input_ids": None, "text": []}, "text"),
    ({"input_ids": []}, "input_ids"),
    ({"input_ids": [10**6]}, "input_ids"),
    ({"input_ids": [400] * CONTEXT}, "input_ids"),
    ({"input_ids": [IDS] * 9} | sampled(n=128), "sampling_params.n"),
    ({"input_ids": [IDS] * 2, "sampling_params": [{"n": 2}, {}]}, "sampling_params.n"),
    ({"input_ids": [IDS] * 2, "sampling_params": [{}]}, "sampling_params"),
    ({"image_data": "cat.png"}, "image_data"),
    ({"lora_path": "adapter"}, "lora_path"),
    ({"session_params": {"id": "a"}}, "session_params"),
    ({"custom_logit_processor": "{}"}, "custom_logit_processor"),
    ({"token_ids_logprob": [5]}, "token_ids_logprob"),
    ({"return_hidden_states": True}, "return_hidden_states"),
    ({"top_logprobs_num": 21}, "top_logprobs_num"),
    ({"return_logprob": True, "logprob_start_len": 5}, "logprob_start_len"),
    (
        {"input_ids": [400] * 2000, "return_logprob": True, "logprob_start_len": 0}
        | {"top_logprobs_num": 20, **sampled(n=128)},
        "logprob_start_len",
    ),
    ({"require_reasoning": True} | sampled(regex="a"), "require_reasoning"),
    (sampled(max_tokens=5), "sampling_params.max_tokens"),
    (sampled(stop_regex="a+"), "sampling_params.stop_regex"),
    (sampled(structural_tag="{}"), "sampling_params.structural_tag"),
    (sampled(beam_width=4), "sampling_params.beam_width"),
    (sampled(top_p=2), "sampling_params.top_p"),
    (sampled(temperature=-1), "sampling_params.temperature"),
    (sampled(min_new_tokens=129), "sampling_params.min_new_tokens"),
    (sampled(regex="a", ebnf='root ::= "a"'), "sampling_params"),
    (sampled(json_schema="{"), "sampling_params.json_schema"),
]


async def test_what_cannot_be_honoured_is_refused_by_name(http, worker):
    for fields, param in REFUSED:
        reply = await http.post("/generate", json={"input_ids": IDS} | fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert worker.requests == []
