"""The published templates of GLM, Kimi and Qwen give the prompts that transformers gives."""

import copy
import json
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from baton_gateway.tokenizer import unquote
from tests.gateway.generated_chats import draw_chat
from tests.gateway.harness import HELLO, READ_FILE
from tests.gateway.prompting import calling, chat_of, load, prompt_of, result
from tests.support.odd_checkpoints import edit_tokenizer_config

CALL_FORMAT_OF = {
    "GLM-5.2": "glm47",
    "Kimi-K2-Instruct": "kimi_k2",
    "Kimi-K2.5": "kimi_k2",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
}
DISTILL = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"


@pytest.fixture
def with_template(odd, public_data):
    def write(name):
        source = (public_data / "templates" / f"{name}.jinja").read_text()
        edit_tokenizer_config(odd, chat_template=source)
        return odd

    return write


def with_parsed_arguments(messages):
    """As servers hand them to a template."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("name", [*CALL_FORMAT_OF, DISTILL])
def test_generated_conversations_are_written_as_transformers_writes_them(with_template, name):
    folder = with_template(name)
    model, oracle = load(folder), AutoTokenizer.from_pretrained(folder)
    for seed in range(100):
        body = draw_chat(seed, plain=True)
        if name == DISTILL and "tools" in body:  # its template has no place for them
            continue
        switch = [{}, *(dict.fromkeys(("thinking", "enable_thinking"), on) for on in (True, False))]
        variables = switch[seed % 3]
        # Kimi-K2's template appends to a list, which transformers' sandbox would refuse.
        with patch("jinja2.sandbox.modifies_known_mutable", return_value=False):
            expected = oracle.apply_chat_template(
                with_parsed_arguments(body["messages"]),
                tools=body.get("tools"),
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        prompt = prompt_of(model, *body.pop("messages"), **body, chat_template_kwargs=variables)
        assert unquote(prompt) == expected, seed


@pytest.mark.parametrize("name", CALL_FORMAT_OF)
def test_the_template_selects_the_parser(with_template, name):
    assert load(with_template(name)).call_format.name == CALL_FORMAT_OF[name]


@pytest.mark.parametrize(
    ("name", "body", "starts_thinking"),
    [
        ("GLM-5.2", {}, True),
        ("GLM-5.2", {"reasoning_effort": "none"}, False),
        ("Kimi-K2.5", {}, True),
        ("Kimi-K2.5", {"thinking": {"type": "disabled"}}, False),
        ("qwen3", {"enable_thinking": False}, False),
        (DISTILL, {"enable_thinking": True}, True),
    ],
)
def test_the_parser_knows_if_the_prompt_opened_the_reasoning(
    with_template, name, body, starts_thinking
):
    chat = chat_of(load(with_template(name)), *HELLO, **body)
    assert chat.syntax.starts_thinking == starts_thinking
    assert unquote(chat.prompt).rstrip().endswith("<think>" if starts_thinking else "</think>")


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "Kimi-K2.5"])
def test_kimi_sees_its_own_ids_whatever_the_client_made_of_them(with_template, name):
    history = [calling("call_9", "toolu_1"), result("toolu_1"), result("call_9")]
    messages = [*HELLO, *history, calling("x"), result("x")]
    prompt = unquote(prompt_of(load(with_template(name)), *messages, tools=[READ_FILE]))
    for number, returned in enumerate(["CALL_9", "TOOLU_1", "X"]):
        assert f"<|tool_call_begin|>functions.read_file:{number}<|" in prompt
        assert f"## Return of functions.read_file:{number}\n{returned}" in prompt
