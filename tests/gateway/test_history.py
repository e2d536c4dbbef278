"""What clients keep in a chat's history, and send again in every turn."""

from base64 import b64encode
from itertools import pairwise

import pytest

from baton_core.settings import Settings
from baton_gateway import planning
from baton_gateway.errors import ContextOverflowError
from baton_gateway.model import Model
from baton_gateway.request import Call, Conversation, Message, Request
from tests.gateway.harness import HELLO, READ_FILE, TOKENIZER, V32

CALLED = {"name": "read_file", "arguments": '{"path": "a"}'}
CALLING = {"role": "assistant", "tool_calls": [{"id": "c", "function": CALLED}]}
PNG = "data:image/png;base64,iVBORw0KGgo="
NOTES = "data:text/plain;base64," + b64encode("größe".encode()).decode()
TEXTS = [
    ({"type": "file", "file": {"filename": "a.txt", "file_data": NOTES}}, "a.txt\ngröße"),
    ({"type": "document", "title": "T", "source": {"type": "text", "data": "body"}}, "T\nbody"),
    ({"type": "search_result", "source": "s", "content": [{"text": "hit"}]}, "s\nhit"),
    ({"type": "resource", "resource": {"uri": "file:a", "text": "body"}}, "file:a\nbody"),
    ({"type": "tool_reference", "tool_name": "water"}, "The tool water is available."),
]
MEDIA = [
    ({"type": "image_url", "image_url": {"url": PNG}}, "An image"),
    ({"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}, "An image"),
    ({"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBE"}}, "A file"),
    ({"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}}, "A recording"),
]


@pytest.fixture
def prompt_of(http, worker):
    async def send(*messages, **fields):
        body = {"messages": [*HELLO, *messages], **fields}
        response = await http.post("/v1/chat/completions", json=body)
        assert response.status_code == 200, response.text
        return worker.prompt

    return send


def result(content):
    return {"role": "tool", "tool_call_id": "c", "content": content}


async def test_media_in_a_result_become_a_note_but_a_users_own_are_refused(http, prompt_of):
    for part, subject in MEDIA:
        prompt = await prompt_of(CALLING, result([{"type": "text", "text": "See:"}, part]))
        assert f"<result>See:\n[{subject} was left out here" in prompt
        assert "base64" not in prompt
        body = {"messages": [{"role": "user", "content": [part]}]}
        refusal = await http.post("/v1/chat/completions", json=body)
        assert refusal.status_code == 400
        assert part["type"] in refusal.json()["error"]["message"]


async def test_documents_and_references_are_text_in_any_role(prompt_of):
    for part, text in TEXTS:
        assert f"<result>{text}</result>" in await prompt_of(CALLING, result([part]))
        assert f"{text}<｜Assistant｜>" in await prompt_of({"role": "user", "content": [part]})


async def test_a_result_that_is_no_text_is_shown_as_json(prompt_of):
    assert '<result>{"size": 3}</result>' in await prompt_of(CALLING, result({"size": 3}))
    assert "<result>3</result>" in await prompt_of(CALLING, result(3))


async def test_thinking_parts_are_reasoning(prompt_of):
    plain = CALLING | {"content": "Reading.", "reasoning_content": "Look first."}
    expected = await prompt_of(plain, result("x"), thinking=True)
    assert "Look first.</think>Reading." in expected
    for part in [
        {"type": "thinking", "thinking": "Look first.", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Look first."}]},
        {"type": "reasoning", "text": "Look first."},
    ]:
        content = [part, {"type": "redacted_thinking", "data": "s"}, {"text": "Reading."}]
        said = CALLING | {"content": content}
        assert await prompt_of(said, result("x"), thinking=True) == expected


async def test_other_spellings_of_a_call_give_the_same_prompt(prompt_of):
    expected = await prompt_of(CALLING, result("x"))
    twice = CALLING | {"content": [{"type": "tool_use", "id": "c", "name": "read_file"}]}
    assert await prompt_of(twice, result("x")) == expected
    older = {"role": "assistant", "content": None, "function_call": CALLED}
    answer = {"role": "function", "name": "read_file", "content": "x"}
    assert await prompt_of(older, answer) == expected
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "+a"}}
    prompt = await prompt_of({"role": "assistant", "tool_calls": [custom]}, result("x"))
    assert 'name="input" string="true">+a<' in prompt


async def test_only_a_final_prefix_is_continued(prompt_of):
    begun = {"role": "assistant", "content": "def sort(", "prefix": True}
    assert (await prompt_of(begun)).endswith("def sort(")
    assert "def sort(<｜end▁of▁sentence｜>" in await prompt_of(begun, *HELLO)
    assert await prompt_of(HELLO[0] | {"prefix": True}) == await prompt_of(*HELLO)


async def test_a_hosted_tool_is_left_out(prompt_of):
    expected = await prompt_of(tools=[READ_FILE])
    assert await prompt_of(tools=[{"type": "web_search_preview"}, READ_FILE]) == expected


def turn(number):
    return [Message("user", f"Question {number}"), Message("assistant", f"Answer {number}")]


def step(number):
    call = Call(str(number), "read_file", {})
    return [Message("assistant", calls=[call]), Message("tool", f"Page {number}", call_id=call.id)]


def test_truncation_drops_no_more_than_it_must_and_keeps_the_task():
    model = Model(Settings.load(model_path=str(V32)))
    system = Message("system", "Be brief.")
    task = Message("user", "Read on.")
    turns = [message for number in range(3) for message in turn(number)]
    steps = [message for number in range(3) for message in step(number)]

    def prompt(messages, context_length, max_tokens=5, truncates=True):
        request = Request([Conversation(messages)], max_tokens=max_tokens, truncates=truncates)
        return planning.plan(request, model, context_length).prompts[0].tokens

    whole = [system, *turns, task, *steps]
    forms = [[system, *turns[start:], task, *steps] for start in (0, 2, 4, 6)]
    forms += [[system, task, *steps[start:]] for start in (2, 4)]
    prompts = [prompt(form, 9999, truncates=False) for form in forms]
    for longer, shorter in pairwise(prompts):
        assert prompt(whole, len(longer) + 5) == longer
        assert prompt(whole, len(longer) + 4) == shorter
    assert "Page 2" in TOKENIZER.decode(prompts[-1])
    with pytest.raises(ContextOverflowError):
        prompt(whole, len(prompts[-1]) + 4)

    call, answer = step(9)
    interrupted = [system, *turn(0), call, Message("user", "Hurry."), answer, task]
    assert prompt(interrupted, len(prompt([system, task], 9999)) + 5) == prompt(
        [system, task], 9999
    )

    full = len(prompts[0])
    assert prompt(whole, full + 1, max_tokens=None) == prompts[0]
    assert len(prompt(whole, full, max_tokens=None)) <= full - full // 8
