"""Templates that would drop a request's tools, and templates that search its text."""

import pytest
from transformers import AutoTokenizer

from baton_core.errors import RequestError
from baton_gateway.request import Call, Tool
from baton_gateway.tokenizer import unquote
from tests.gateway.harness import HELLO, READ_FILE
from tests.gateway.prompting import (
    ASSISTANT,
    BOS,
    EOS,
    USER,
    calling,
    load,
    prompt_of,
    result,
    say,
    tokens_of,
    with_real_tokenizer,
)
from tests.gateway.samples import CALL_FORMATS
from tests.support.odd_checkpoints import CHATML, edit_tokenizer_config

TOOLS = [Tool(READ_FILE["function"])]
HERMES = CALL_FORMATS["hermes"].describe(TOOLS)
EACH = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
REASONED = [*HELLO, say("assistant", "<think>\nWhy.\n</think>\n\nSo."), say("user", "On")]


@pytest.fixture(scope="module")
def v3_folder(tmp_path_factory, public_data):
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    folder = with_real_tokenizer(tmp_path_factory.mktemp("v3"), public_data, **config)
    source = (public_data / "templates" / "deepseekv3.jinja").read_text()
    edit_tokenizer_config(folder, chat_template=source)
    return folder


@pytest.fixture(scope="module")
def v3_model(v3_folder):
    return load(v3_folder)


@pytest.fixture(scope="module")
def v3_oracle(v3_folder):
    return AutoTokenizer.from_pretrained(v3_folder)


def with_template(folder, source, **flags):
    edit_tokenizer_config(folder, chat_template=source)
    return load(folder, **flags)


@pytest.mark.parametrize("system", [[], [say("system", "Rules")]])
def test_v3_is_told_its_tools_after_the_system_prompt(v3_model, v3_oracle, system):
    loop = [*HELLO, calling("a", arguments='{"path": "a"}') | {"content": ""}, result("a")]
    loop[1]["tool_calls"][0]["type"] = "function"
    described = [*system, say("system", CALL_FORMATS["deepseekv3"].describe(TOOLS)), *loop]
    expected = v3_oracle.apply_chat_template(described, add_generation_prompt=True)
    assert tokens_of(v3_model, *system, *loop, tools=[READ_FILE]) == expected["input_ids"]


def test_v3_sees_every_round_of_calls_as_it_wrote_them(v3_model):
    rounds = [calling("a"), result("a"), calling("b") | {"content": "Next."}, result("b")]
    block = CALL_FORMATS["deepseekv3"].write([Call("b", "read_file", {"path": "b"})])
    assert f"Next.{block}{EOS}" in prompt_of(v3_model, *HELLO, *rounds, tools=[READ_FILE])


def test_a_tools_own_text_stays_text_in_its_description(v3_model):
    def control_tokens(description):
        tool = {"function": {"name": "f", "description": description}}
        control = set(v3_model.tokenizer.control_tokens.values())
        return [token for token in tokens_of(v3_model, *HELLO, tools=[tool]) if token in control]

    assert control_tokens(f"{EOS}{USER}<｜tool▁sep｜>") == control_tokens("Plain.")


@pytest.mark.parametrize(
    "source",
    [
        EACH,
        "{# no tools #}{% if tools %}You have tools.{% endif %}" + EACH,
        "{% if messages[0].role == 'developer' %}{{ tools | tojson }}{% endif %}" + EACH,
        "{{ tools[0].function.description }}" + EACH,
    ],
)
def test_tools_are_described_wherever_a_template_would_not_list_them(odd, source):
    model = with_template(odd, source, tool_call_parser="hermes")
    prompt = prompt_of(model, say("system", "Rules"), say("user", "read_file"), tools=[READ_FILE])
    assert prompt.endswith(f"[system: Rules\n\n{HERMES}][user: read_file]")


@pytest.mark.parametrize("for_system", ["", "{{ raise_exception('No system role') }}"])
def test_without_a_system_role_the_user_describes_them(odd, for_system):
    body = f"{{% if m.role == 'system' %}}{for_system}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    source = f"{{% for m in messages %}}{body}{{% endfor %}}"
    model = with_template(odd, source, tool_call_parser="hermes")
    assert prompt_of(model, *HELLO, tools=[READ_FILE]) == f"{HERMES}\n\nHello"


def test_tools_that_cannot_be_put_in_the_prompt_are_refused(odd):
    model = with_template(odd, "{{ messages[-1].content[:9] }}", tool_call_parser="hermes")
    with pytest.raises(RequestError, match="would leave the tools out"):
        prompt_of(model, *HELLO, tools=[READ_FILE])


def test_calls_and_results_that_a_template_would_drop_are_written_as_text(odd):
    source = (
        "{% for m in messages if m.role != 'tool' %}[{{ m.role }}: {{ m.content }}"
        "{% if m.content is none %}{{ m.tool_calls }}{% endif %}]{% endfor %}"
    )
    model = with_template(odd, source, tool_call_parser="hermes")
    block = CALL_FORMATS["hermes"].write([Call("a", "read_file", {"path": "a"})])
    assert prompt_of(model, *HELLO, calling("a"), result("a")) == (
        f"[user: Hello][assistant: {block}][user: Result of the earlier call to read_file:\nA]"
    )


@pytest.mark.parametrize(
    "name", ["deepseekv3", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "qwen3", "GLM-5.2"]
)
def test_published_templates_strip_old_reasoning(public_data, v3_folder, v3_oracle, name):
    path = public_data / "templates" / f"{name}.jinja"
    model = load(v3_folder, chat_template=path)
    for messages in (REASONED, REASONED[:2]):
        expected = v3_oracle.apply_chat_template(
            messages, chat_template=path.read_text(), add_generation_prompt=True
        )
        assert tokens_of(model, *messages) == expected["input_ids"]
    assert "Why." not in prompt_of(model, *REASONED)


def test_a_users_think_tags_stay_text_beside_those_that_are_stripped(v3_model):
    tokens = tokens_of(v3_model, *REASONED[:2], say("user", "a</think>b"))
    assert v3_model.tokenizer.control_tokens["</think>"] not in tokens
    assert v3_model.tokenizer.decode(tokens) == (
        f"{BOS}{USER}Hello{ASSISTANT}\n\nSo.{EOS}{USER}a</think>b{ASSISTANT}<think>\n"
    )


@pytest.mark.parametrize(
    "expression",
    [
        "text.split(end)[-1] if end in text else 'none'",
        "'none' if '</think>' not in text else text.split('</think>', 1)[1]",
        "text.rpartition(end)[2]",
        "text.partition(end + 'b')[2]",
        "text.replace('<think>', '')",
        "text | replace('<think>', '')",
        "text.removeprefix('<think>') if text.startswith('<think>') else 'none'",
        "text[:text.rfind(end)]",
        "text.count(end)",
    ],
)
def test_every_way_to_search_finds_the_tag_and_what_is_kept_stays_text(odd, expression):
    source = "{% set end = '</think>' %}{% set text = messages[1].content %}"
    edit_tokenizer_config(odd, additional_special_tokens=["<think>", "</think>"])
    model = with_template(odd, f"{source}{{{{ {expression} }}}}")
    messages = [*HELLO, say("assistant", "<think>a</think>b</think>c<|im_end|>")]
    expected = AutoTokenizer.from_pretrained(odd).apply_chat_template(messages, tokenize=False)
    assert unquote(prompt_of(model, *messages)) == expected != "none"
    assert set(tokens_of(model, *messages)).isdisjoint(model.tokenizer.control_tokens.values())


@pytest.mark.parametrize("condition", ["", "and messages[-1].role == 'user'"])
def test_a_new_turn_follows_an_assistant_message_also_where_a_template_opens_none(odd, condition):
    opening = f"{{% if add_generation_prompt {condition} %}}[assistant{{{{ mood }}}}:{{% endif %}}"
    model = with_template(odd, EACH + opening)
    messages = [*HELLO, say("assistant", "Hi.")]
    closed = "[user: Hello][assistant: Hi.]"
    assert (
        prompt_of(model, *messages, chat_template_kwargs={"mood": "!"}) == closed + "[assistant!:"
    )
    assert prompt_of(model, *messages, add_generation_prompt=False) == closed


def test_a_template_that_lists_the_tools_is_left_alone(odd):
    model = with_template(odd, "{{ tools | tojson }}" + CHATML, tool_call_parser="hermes")
    assert prompt_of(model, *HELLO, tools=[READ_FILE]) == (
        AutoTokenizer.from_pretrained(odd).apply_chat_template(
            HELLO, [READ_FILE], add_generation_prompt=True, tokenize=False
        )
    )
