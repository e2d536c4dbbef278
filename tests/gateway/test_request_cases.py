"""Every model-labelled case of data/request-cases.jsonl gives its expected result.

A case names the model that it was found on. Here it runs on the smallest that can show the result:
a scripted worker where only the gateway matters, and real workers where they do.
"""

import json
import re
from contextlib import asynccontextmanager
from pathlib import Path

import jsonschema
import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from tests.gateway.constraining import deepseek_vocabulary, small_vocabulary, written
from tests.gateway.harness import CONTEXT, MODEL, V32, frames, gateway
from tests.gateway.open_responses import OpenResponses
from tests.gateway.prompting import ASSISTANT, EOS, with_real_tokenizer
from tests.gateway.samples import CALL_FORMATS
from tests.support import odd_checkpoints
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.workers import workers

_LINES = (Path(__file__).parent / "data" / "request-cases.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, _LINES)}
TESTED = []


def cases(*ids):
    TESTED.extend(ids)
    return pytest.mark.parametrize("case", [CASES[id] for id in ids], ids=ids)


@asynccontextmanager
async def real_model(folder):
    async with (
        workers(folder, served_model_name=MODEL, prefill_workers=0) as pair,
        gateway(*pair.workers, model_path=str(folder)) as client,
    ):
        yield client


@pytest.fixture
async def recall():
    async with real_model(V32) as client:
        yield client


@pytest.fixture
async def checkpoint(case, odd):
    if case["checkpoint"] != "base":
        getattr(odd_checkpoints, case["checkpoint"])(odd)
    async with real_model(odd) as client:
        yield client


async def send(client, case, **changes):
    response = await client.post(case["route"], json=case["body"] | changes)
    assert response.status_code == 200, response.text
    return frames(response) if case["body"].get("stream") else response.json()


async def first_response(client):
    body = {"input": "Name a fruit.", "max_output_tokens": 4}
    return (await client.post("/v1/responses", json=body)).json()


def rendered(body, *arguments):
    ran = CliRunner().invoke(app, ["render", *map(str, arguments)], input=json.dumps(body))
    assert ran.exit_code == 0, ran.stderr
    return ran.stdout


def test_no_case_is_left_out():
    assert sorted(TESTED) == sorted(CASES) and len(CASES) == 31


# Checkpoints


@cases(
    "tied_flag_with_own_head",
    "tied_only_head_saved",
    "rope_dynamic",
    "rope_scaling_added_to_v5_config",
)
async def test_log_probabilities_are_those_of_transformers(case, checkpoint, odd):
    [choice] = (await send(checkpoint, case, return_token_ids=True))["choices"]
    served = choice["logprobs"]["token_logprobs"][1:]
    recorded = json.loads(re.search(r"transformers': (\[.*\])", case["expect"])[1])
    assert served[:3] == pytest.approx(recorded, abs=TOLERANCE)
    exact, _ = Oracle(odd).logprobs(choice["prompt_token_ids"])
    assert served == pytest.approx(exact.tolist(), abs=TOLERANCE)


@cases("rope_linear")
async def test_scaling_lengthens_the_context(case, checkpoint):
    assert (await send(checkpoint, case))["usage"]["prompt_tokens"] == 300
    assert (await checkpoint.get("/v1/models")).json()["data"][0]["max_model_len"] == 1024


@cases("eos_in_tokenizer_only")
async def test_the_tokenizers_end_token_stops_a_reply(case, checkpoint):
    reply = await send(checkpoint, case)
    [choice] = reply["choices"]
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)
    assert not choice["message"]["content"]


@cases("named_templates")
async def test_the_default_template_serves_a_chat(case, checkpoint, odd):
    await send(checkpoint, case)
    assert rendered(case["body"], odd).startswith("<|im_start|>user")


# Prompts


@cases("offset-bos")
async def test_offsets_point_into_the_text(case, checkpoint):
    [choice] = (await send(checkpoint, case))["choices"]
    assert choice["text"] == "the cat sat"
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 7]


@cases("add-special-tokens-1")
async def test_special_tokens_can_be_left_out(case, checkpoint):
    assert (await send(checkpoint, case))["choices"][0]["prompt_token_ids"] == [1, 290, 293]


@cases("prefix")
def test_a_prefix_is_continued(case):
    assert rendered(case["body"], V32).endswith("def sort(")


@cases("ends-with-assistant")
def test_a_new_turn_follows_an_assistant_message(case):
    assert rendered(case["body"], V32).endswith(f"Hi.{EOS}{ASSISTANT}</think>")


@cases("tools-unseen")
def test_v3_sees_its_tools(case, public_data, tmp_path):
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    folder = with_real_tokenizer(tmp_path, public_data, **config)
    (folder / "chat_template.jinja").symlink_to(public_data / "templates" / "deepseekv3.jinja")
    prompt = rendered(case["body"], folder)
    assert "get_weather" in prompt and CALL_FORMATS["deepseekv3"].openers[0] in prompt


@cases("template-as-json")
def test_a_json_file_gives_the_template_inside_it(case, tmp_path):
    (path := tmp_path / "chat_template.json").write_text(json.dumps(case["body"]))
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    assert rendered(body, V32, "--chat-template", path) == "user: Hi\nassistant:"


# Constrained output


@cases("names-record", "format-uuid4")
async def test_a_keyword_that_restricts_nothing_is_accepted(case, recall):
    schema = case["body"]["response_format"]["json_schema"]["schema"]
    await send(recall, case)
    # The test model would never end such a reply, so a random walk through its grammar does.
    vocabulary = small_vocabulary()
    reply = vocabulary.walk(vocabulary.plan(**case["body"] | {"max_tokens": None}), seed=0)
    jsonschema.validate(json.loads(reply.joined("text")), schema)


@cases("lookahead-required", "optional-unsatisfiable-enum")
async def test_a_tool_that_is_not_strict_never_fails(case, recall):
    assert (await send(recall, case))["usage"]["completion_tokens"] == case["body"]["max_tokens"]


@cases("extra-arguments-true")
def test_additional_properties_are_admitted(case):
    vocabulary = small_vocabulary()
    call = written("deepseekv32", {"id": 1, "shelf": "top"})
    assert vocabulary.accepts(vocabulary.plan(**case["body"]), call)


@cases("bounded-string")
@pytest.mark.parametrize("length", [0, 255, 256])
def test_a_bounded_string_can_be_written_in_deepseeks_vocabulary(case, length, public_data):
    vocabulary = deepseek_vocabulary(public_data, False)
    value = ('Größe <b> 中文, "so"\nand on. ' * 20)[:length]
    call = written("deepseekv32", {"a": value})
    assert vocabulary.accepts(vocabulary.plan(**case["body"]), call) == (length <= 255)


# Agents


@cases("item-reference")
async def test_a_reference_stands_for_its_item(case, http, worker):
    [item] = (await first_response(http))["output"]
    question, reference, follow_up = case["body"]["input"]
    referred = await send(http, case, input=[question, reference | {"id": item["id"]}, follow_up])
    prompt = worker.prompt
    spelled_out = await send(http, case, input=[question, item, follow_up])
    assert referred["usage"]["input_tokens"] == spelled_out["usage"]["input_tokens"]
    assert prompt == worker.prompt and item["content"][0]["text"] in prompt


@cases("cut-item")
async def test_a_cut_item_is_incomplete(case, http):
    response = await send(http, case)
    assert response["status"] == response["output"][-1]["status"] == "incomplete"


@cases("truncation-short")
async def test_an_input_that_fits_is_not_truncated(case, http, worker):
    await send(http, case)
    assert case["body"]["input"] in worker.prompt


@cases("responses-get")
async def test_a_stored_response_can_be_fetched(case, http):
    stored = await first_response(http)
    method, path = case["route"].replace("$ID", stored["id"]).split()
    assert (await http.request(method, path)).json() == stored


@cases("response-fields")
async def test_a_response_fits_the_open_responses_schema(case, http, public_data):
    OpenResponses(public_data).check_json(await send(http, case))


@cases("hosted-tool")
async def test_a_hosted_tool_is_left_out(case, http, worker):
    await send(http, case)
    prompt = worker.prompt
    await send(http, case, tools=[])
    assert prompt == worker.prompt


@cases("thinking-part")
async def test_a_thinking_part_is_reasoning(case, worker, tmp_path):
    (path := tmp_path / "chat.jinja").write_text("{{ messages | tojson }}")  # keeps old reasoning
    question, _, follow_up = case["body"]["messages"]
    answer = {"role": "assistant", "content": "4", "reasoning_content": "Add them."}
    async with gateway(worker, chat_template=path) as client:
        await send(client, case)
        prompt = worker.prompt
        await send(client, case, messages=[question, answer, follow_up])
    assert prompt == worker.prompt and "Add them." in prompt


@cases("tool-reference")
async def test_a_tool_reference_names_its_tool(case, http, worker):
    await send(http, case)
    assert re.search("<result>[^<]*water[^<]*</result>", worker.prompt)


@cases("image-in-result")
async def test_an_image_in_a_result_becomes_a_note(case, http, worker):
    await send(http, case)
    assert re.search("<result>[^<]*image[^<]*left out[^<]*</result>", worker.prompt)


@cases("start-usage-system")
async def test_message_start_has_the_cache_counts(case, recall):
    await send(recall, case)
    events = {event["type"]: event for event in await send(recall, case)}
    start = events["message_start"]["message"]["usage"]
    end = events["message_delta"]["usage"]
    assert start["input_tokens"] == end["input_tokens"]
    assert start["cache_read_input_tokens"] == end["cache_read_input_tokens"] > 0


@cases("limit-beyond-window")
async def test_a_limit_beyond_the_window_is_clamped(case, http, worker):
    assert (await send(http, case))["stop_reason"] == "stop_sequence"
    worker.script = "on and " * CONTEXT
    worker.tokens_per_delta = CONTEXT
    assert (await send(http, case))["stop_reason"] == "model_context_window_exceeded"


@cases("overflow-wording")
async def test_overflow_is_told_in_the_words_that_clients_look_for(case, http):
    body = {"messages": [{"role": "user", "content": "on and " * CONTEXT}], "max_tokens": 1}
    phrases = re.findall('"(.*?)"', case["expect"])
    for route, phrase in zip(case["route"].split(", "), phrases, strict=True):
        response = await http.post(route, json=body)
        assert response.status_code == 400 and phrase in response.json()["error"]["message"]
