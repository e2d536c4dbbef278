import json
import shutil
from itertools import pairwise

import pytest
from tokenizers import Tokenizer
from tokenizers.normalizers import Prepend
from tokenizers.processors import TemplateProcessing

from tests.gateway.harness import (
    CONTEXT,
    EOS,
    HELLO,
    MODEL,
    TOKENIZER,
    V32,
    encode,
    frames,
    gateway,
    score,
)


async def complete(http, **body):
    response = await http.post("/v1/completions", json={"prompt": "Say", "max_tokens": 99, **body})
    assert response.status_code == 200, response.text
    return response.json()


async def stream(http, **body):
    body = {"prompt": "Say", "max_tokens": 99, "stream": True, **body}
    response = await http.post("/v1/completions", json=body)
    assert response.text.endswith("data: [DONE]\n\n")
    return frames(response)


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_the_official_client_gets_text_and_usage(openai, worker):
    reply = await openai.completions.create(model=MODEL, prompt="Say")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hi there.", "stop")
    assert reply.usage.prompt_tokens == len(encode("Say"))
    assert reply.usage.completion_tokens == len(encode("Hi there.")) + 1
    assert reply.usage.prompt_tokens_details.cached_tokens == 1
    assert worker.requests[0].prompt == encode("Say")


@pytest.mark.parametrize("tokens_per_delta", [1, 3])
async def test_characters_that_span_tokens_stream_whole(http, worker, tokens_per_delta):
    worker.script = "größe 🚀 缓存"
    worker.tokens_per_delta = tokens_per_delta
    *chunks, last = await stream(http, stream_options={"include_usage": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == worker.script
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks[-2:]] == [None, "stop"]
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == len(encode(worker.script)) + 1


async def test_a_client_that_splits_at_unicode_line_breaks_gets_whole_events(http, worker):
    worker.script = "a\x85b\u2028c\u2029d\x0b\x0c\x1c\r"
    reply = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
    lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
    assert "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines) == worker.script


async def test_broken_utf8_and_ids_past_the_tokenizer_do_no_harm(http, worker):
    lead, *_ = encode("🚀")
    worker.script = [lead, *encode("a"), 10**6, lead]
    assert (await complete(http))["choices"][0]["text"] == "\ufffda\ufffd"


async def test_the_first_text_is_sent_before_the_second_token_exists(http, worker):
    worker.script = "ZZZ"
    worker.hang_after = 1
    async with http.stream(
        "POST", "/v1/completions", json={"prompt": "a", "stream": True}
    ) as reply:
        first = await anext(reply.aiter_lines())
    assert json.loads(first.removeprefix("data: "))["choices"][0]["text"] == "Z"


@pytest.mark.parametrize("tokens_per_delta", [1, 4, 100])
async def test_a_stop_string_is_cut_and_ends_the_count(http, worker, tokens_per_delta):
    worker.script = "one ST two STOP three"
    worker.tokens_per_delta = tokens_per_delta
    reply = await complete(http, stop=["", "STOP"])
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (
        "one ST two ",
        "stop",
    )
    tokens = encode(worker.script)
    needed = next(n for n in range(99) if "STOP" in TOKENIZER.decode(tokens[:n]))
    assert reply["usage"]["completion_tokens"] == needed
    chunks = await stream(http, stop="STOP")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "one ST two "


async def test_the_start_of_a_stop_string_is_released_at_the_end(http, worker):
    worker.script = "one ST"
    assert (await complete(http, stop="STOP"))["choices"][0]["text"] == "one ST"


async def test_echo_scores_every_prompt_token_and_even_a_final_eos(http, worker):
    worker.script = ""
    prompts = [encode("🚀 up"), encode("x")]
    reply = await complete(
        http, prompt=prompts, max_tokens=1, echo=True, logprobs=2, return_tokens_as_token_ids=True
    )
    assert [choice["text"] for choice in reply["choices"]] == ["🚀 up", "x"]
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        tokens = [*prompt, EOS]
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == [f"token_id:{token}" for token in tokens]
        assert logprobs["token_logprobs"] == [None, *(score(t, 0).logprob for t in tokens[1:])]
        assert logprobs["top_logprobs"][-1] == {
            "token_id:100": -0.5,
            "token_id:101": -0.5,
            f"token_id:{EOS}": score(EOS, 0).logprob,
        }
        assert logprobs["text_offset"][-1] == len(choice["text"])


async def test_streamed_logprobs_add_up_to_the_whole(http):
    options = {"prompt": "é?", "echo": True, "logprobs": 1, "return_token_ids": True}
    [whole] = (await complete(http, **options))["choices"]
    parts = [chunk["choices"][0] for chunk in await stream(http, **options)]
    for name, entries in whole["logprobs"].items():
        assert [entry for part in parts for entry in part["logprobs"][name]] == entries
    assert whole["logprobs"]["tokens"][:2] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert whole["prompt_token_ids"] == encode("é?")


async def test_no_tokens_with_echo_scores_only_the_prompt(http):
    reply = await complete(http, prompt=[7, 8, 9], max_tokens=0, echo=True, logprobs=0)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [
        None,
        *(score(token, 0).logprob for token in (8, 9)),
    ]
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        0,
        "length",
    )


async def test_sampling_options_reach_the_worker(http, worker):
    options = {"temperature": 0.5, "top_p": 0.25, "min_p": 0.125, "repetition_penalty": 1.5}
    await complete(http, **options, top_k=-1, seed=-1, logit_bias={"7": -3}, ignore_eos=True)
    [request] = worker.requests
    assert {name: getattr(request.sampling, name) for name in options} == options
    assert (request.sampling.top_k, request.sampling.seed) == (0, 2**64 - 1)
    assert (request.sampling.logit_bias, request.stop_tokens) == ({7: -3}, frozenset())


async def test_choices_have_distinct_seeds_that_follow_from_the_request(http, worker):
    worker.script = lambda request: str(request.sampling.seed)

    async def seeds(**body):
        return [choice["text"] for choice in (await complete(http, n=3, **body))["choices"]]

    seeded = await seeds(seed=5)
    assert seeded[0] == "5"
    assert await seeds(seed=5) == seeded
    assert len({*seeded, *await seeds(seed=6), *await seeds(), *await seeds()}) == 12


async def test_special_tokens_are_skipped_but_never_the_call_marker(http, worker):
    worker.script = "a<｜User｜>b｜DSML｜c"
    assert (await complete(http))["choices"][0]["text"] == "ab｜DSML｜c"
    assert (await complete(http, skip_special_tokens=False))["choices"][0]["text"] == worker.script
    assert (await complete(http, stop="<｜User｜>"))["choices"][0]["text"] == "a"


async def test_models_names_the_model_and_its_context(openai):
    [model] = (await openai.models.list()).data
    assert (model.id, model.max_model_len) == (MODEL, CONTEXT)


async def test_the_tokenizer_routes_agree_with_generation(http, worker):
    text = "größe <｜User｜>"
    tokens = (await http.post("/tokenize", json={"prompt": text})).json()["tokens"]
    assert tokens == encode(text)
    assert (await http.post("/detokenize", json={"tokens": tokens})).json() == {"prompt": text}
    assert (await http.get("/tokenizer_info")).json()["eos_token"] == "<｜end▁of▁sentence｜>"
    chat = {"messages": [{"role": "user", "content": text}]}
    await http.post("/v1/chat/completions", json=chat)
    assert (await http.post("/tokenize", json=chat)).json()["tokens"] == worker.requests[0].prompt


async def texts(http, **body):
    """The first choice's text, which must be the same whole and streamed."""
    [choice] = (await complete(http, **body))["choices"]
    chunks = await stream(http, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    return choice["text"]


@pytest.mark.parametrize("field", ["include_stop_str_in_output", "no_stop_trim"])
async def test_the_stop_string_or_token_can_be_kept(http, worker, field):
    worker.script = "one STOP two"
    assert await texts(http, stop="STO", **{field: True}) == "one STO"
    worker.script = [*encode("one"), *encode("!")]
    assert await texts(http, stop_token_ids=encode("!")) == "one"
    assert await texts(http, stop_token_ids=encode("!"), **{field: True}) == "one!"


async def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(http, worker):
    worker.script = [token for letter in "aXYbXYc" for token in encode(letter)]
    assert await texts(http, stop="XY", min_tokens=2) == "a"
    assert await texts(http, stop=["XY", "XYZ"], min_tokens=3) == "aXYb"
    assert await texts(http, stop="XY", min_tokens=6) == "aXYbXYc"
    assert worker.requests[-1].min_tokens == 6


async def test_offsets_point_into_the_text_past_hidden_broken_and_cut_tokens(http, worker):
    lead, *_ = encode("🚀")
    worker.script = [*encode("<｜User｜>"), lead, *(encode(letter)[0] for letter in "aXYZ")]
    options = {"prompt": "é", "echo": True, "logprobs": 0, "stop": "XYZ"}
    [choice] = (await complete(http, **options))["choices"]
    assert choice["text"] == "é\ufffda"
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 3, 3, 3]
    parts = [chunk["choices"][0]["logprobs"] for chunk in await stream(http, **options)]
    assert [at for part in parts for at in part["text_offset"]] == [0, 0, 1, 1, 2, 3, 3, 3]


async def test_added_tokens_can_be_left_off_and_take_no_room_in_the_text(worker, tmp_path):
    tokenizer = Tokenizer.from_file(str(V32 / "tokenizer.json"))
    bos = TOKENIZER.id_to_token(0)
    tokenizer.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.normalizer = Prepend(" ")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(V32 / "config.json", tmp_path)
    plain = tokenizer.encode("a b c", add_special_tokens=False).ids
    options = {"prompt": "a b c", "echo": True, "logprobs": 0, "max_tokens": 0}
    async with gateway(worker, model_path=str(tmp_path)) as http:
        for adds, expected in ((None, [0, *plain]), (False, plain)):
            [choice] = (await complete(http, **options, add_special_tokens=adds))["choices"]
            assert worker.requests[-1].prompt == expected
            starts = [*choice["logprobs"]["text_offset"], None]
            spans = [choice["text"][start:end] for start, end in pairwise(starts)]
            pieces = [TOKENIZER.decode([token]) for token in expected]
            assert [span.strip() for span in spans] == [piece.strip() for piece in pieces]


async def test_prompt_logprobs_have_vllms_shape_on_both_routes(http, worker):
    def entry(token, logprob, rank):
        return {"logprob": logprob, "rank": rank, "decoded_token": labels[token]}

    labels = {70: "b", 100: "bytes:\\xa2", 101: "bytes:\\xa3"}
    reply = await complete(http, prompt=[7, 70, 101], prompt_logprobs=2, echo=True, logprobs=1, n=2)
    likeliest = {"100": entry(100, -0.5, 1), "101": entry(101, -0.5, 2)}
    chosen = {"70": entry(70, score(70, 0).logprob, 70)}
    for choice in reply["choices"]:
        assert choice["prompt_logprobs"] == [None, chosen | likeliest, likeliest]
        assert len(choice["logprobs"]["top_logprobs"][1]) == 2
    assert [request.prompt_logprobs for request in worker.requests] == [2, None]
    chat = {"messages": HELLO, "prompt_logprobs": 0}
    first, *scores = (await http.post("/v1/chat/completions", json=chat)).json()["prompt_logprobs"]
    assert first is None
    assert [int(token) for [token] in scores] == worker.requests[-1].prompt[1:]
