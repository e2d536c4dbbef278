"""A family that exists only here is served from its record alone."""

import json
import shutil

import pytest

from baton_core.checkpoint.architectures import ARCHITECTURES, Architecture
from baton_core.settings import Settings
from baton_gateway import families, offline
from baton_gateway.calls.tagged_json import Hermes
from baton_gateway.families.base import GENERIC, Family
from baton_gateway.reasoning import ReasoningFormat
from tests.gateway.harness import HELLO, READ_FILE, V32, gateway
from tests.support.odd_checkpoints import edit_config

CALL = '<tool_call>{"name": "read_file", "arguments": {"path": "a"}}</tool_call>'
OUTPUT = f"Hmm.[/plan]Yes.{CALL}"


class Encoder:
    def render(self, conversation):
        return f"Q: {conversation.messages[-1].content}\nA: [plan]"


class ToyCalls(Hermes):
    name = "toy"


TOY = Family(
    "toy",
    model_types=frozenset({"toy"}),
    encoder=Encoder(),
    call_format=ToyCalls(),
    reasoning=ReasoningFormat("[plan]", "[/plan]"),
)


@pytest.fixture
def toy_model(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [*families.FAMILIES, TOY])
    monkeypatch.setitem(ARCHITECTURES, "ToyForCausalLM", Architecture(("toy",)))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(V32 / name, tmp_path / name)
    edit_config(tmp_path, model_type="toy", architectures=["ToyForCausalLM"])
    return str(tmp_path)


def check_message(message):
    assert (message["reasoning_content"], message["content"]) == ("Hmm.", "Yes.")
    assert message["tool_calls"][0]["function"]["name"] == "read_file"


async def test_the_record_gives_the_prompt_the_parsers_and_the_grammar(toy_model, worker):
    worker.script = OUTPUT
    body = {"messages": HELLO, "tools": [READ_FILE], "tool_choice": "required"}
    async with gateway(worker, model_path=toy_model) as http:
        reply = await http.post("/v1/chat/completions", json=body)
    check_message(reply.json()["choices"][0]["message"])
    assert worker.prompt == "Q: Hello\nA: [plan]"
    grammar = worker.requests[0].grammar
    assert "[/plan]" in grammar and "think>" not in grammar


def test_render_and_parse_know_it_by_name(toy_model):
    render = offline.renderer(Settings.load(), "toy")
    assert render(json.dumps({"messages": HELLO})) == "Q: Hello\nA: [plan]"
    case = {"format": "toy", "output": OUTPUT, "tools": [READ_FILE], "thinking": True}
    [line] = offline.parse_lines(json.dumps(case), chunk=1)
    check_message(json.loads(line)["message"])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "deepseek_v32"}, "deepseekv32"),
        ({"model_type": "deepseek_v3", "architectures": ["DeepseekV32ForCausalLM"]}, "deepseekv32"),
        ({"model_type": "deepseek_v3", "architectures": None}, GENERIC.name),
    ],
)
def test_a_family_is_recognised_by_its_type_or_its_architecture(config, name):
    assert families.family_of(config).name == name
