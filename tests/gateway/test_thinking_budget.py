"""Where the reasoning is closed, with a worker that answers once it has been."""

import pytest

from tests.gateway.harness import HELLO, READ_FILE, TOKENIZER, dsml, encode, frames, gateway

[CLOSE] = encode("</think>")
THOUGHT = "one two three four five six seven eight nine ten"
CHAT = {"messages": HELLO, "reasoning_effort": "high", "return_token_ids": True}


def thinks(thought, answer="Done."):
    def script(request):
        output = list(request.output)
        return output + encode(answer) if CLOSE in output else encode(f"{thought}</think>{answer}")

    return script


async def chat(http, **body):
    reply = await http.post("/v1/chat/completions", json=CHAT | body)
    assert reply.status_code == 200, reply.text
    choice = reply.json()["choices"][0]
    return choice, reply.json()["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize("tokens_per_delta", [1, 4, 1000])
@pytest.mark.parametrize("budget", [0, 1, 7])
async def test_the_cut_does_not_depend_on_how_tokens_arrive(http, worker, budget, tokens_per_delta):
    worker.script, worker.tokens_per_delta = thinks(THOUGHT), tokens_per_delta
    choice, counted = await chat(http, thinking_token_budget=budget, logprobs=True)
    assert choice["token_ids"][: budget + 1] == [*encode(THOUGHT)[:budget], CLOSE]
    assert (counted, choice["message"]["content"]) == (budget, "Done.")
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"thinking_budget": 3}),
        ("/v1/chat/completions", {"max_thinking_tokens": 3, "thinking_token_budget": 9}),
        ("/v1/chat/completions", {"custom_params": {"thinking_budget": 3}}),
        ("/v1/chat/completions", {"chat_template_kwargs": {"thinking_budget": 3}}),
        ("/v1/chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        ("/v1/chat/completions", {"reasoning": {"max_tokens": 3}, "reasoning_effort": None}),
        ("/v1/responses", {"input": "Hello", "reasoning": {"max_tokens": 3}}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        ("/v1/completions", {"prompt": "Hello<think>", "thinking_token_budget": 3}),
        (
            "/generate",
            {"text": "<think>", "sampling_params": {"custom_params": {"thinking_budget": 3}}},
        ),
    ],
)
async def test_every_spelling_is_enforced(http, worker, path, body):
    worker.script = thinks(THOUGHT)
    assert "Done." in (await http.post(path, json=CHAT | body)).text
    assert worker.requests[-1].output == (*encode(THOUGHT)[:3], CLOSE)


@pytest.mark.parametrize("spare", [0, 5])
async def test_reasoning_that_ends_in_time_is_left_alone(http, worker, spare):
    worker.script = thinks(THOUGHT, answer=THOUGHT)
    budget = len(encode(THOUGHT)) + spare
    choice, counted = await chat(http, thinking_token_budget=budget)
    assert choice["message"]["reasoning"] == choice["message"]["content"] == THOUGHT
    assert counted <= budget and len(worker.requests) == 1


async def test_a_reply_that_does_not_think_is_not_cut(http, worker):
    worker.script = THOUGHT
    choice, _ = await chat(http, thinking_token_budget=1, reasoning_effort="none")
    assert choice["message"]["content"] == THOUGHT


async def test_the_tag_lands_neither_in_a_character_nor_in_a_call(http, worker):
    for thought in "a 🦉🦉 b", f"so{dsml('a long path')}and on":
        worker.script = thinks(thought, answer=dsml("final"))
        for budget in range(0, len(encode(thought)), 1 if "🦉" in thought else 5):
            choice, _ = await chat(http, thinking_token_budget=budget, tools=[READ_FILE])
            [call] = choice["message"]["tool_calls"]
            assert call["function"]["arguments"] == '{"path": "final"}'
            kept = choice["token_ids"][: choice["token_ids"].index(CLOSE)]
            assert len(kept) <= budget
            text = TOKENIZER.decode(kept, skip_special_tokens=False)
            assert thought.startswith(text) and text.count("<") == text.count(">")


async def test_a_drafted_call_does_not_cost_the_reasoning_after_it(http, worker):
    thought = f"so{dsml('a draft')}{THOUGHT}"
    worker.script = thinks(thought)
    budget = len(encode(thought)) - 2
    choice, counted = await chat(http, thinking_token_budget=budget, tools=[READ_FILE])
    assert choice["token_ids"].index(CLOSE) == counted == budget
    assert "tool_calls" not in choice["message"]


async def test_a_limit_or_a_stop_token_at_the_tag_ends_the_reply(http, worker):
    worker.script = thinks(THOUGHT)
    for body, reason in ({"max_tokens": 4}, "length"), ({"stop_token_ids": [CLOSE]}, "stop"):
        choice, _ = await chat(http, thinking_token_budget=3, **body)
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (4, reason)


async def test_a_request_can_lift_the_servers_default_budget(worker):
    worker.script = thinks(THOUGHT)
    async with gateway(worker, request_defaults='{"thinking_token_budget": 2}') as http:
        assert (await chat(http))[1] == 2
        assert (await chat(http, thinking_token_budget=-1))[0]["message"]["reasoning"] == THOUGHT
        chunks = frames(await http.post("/v1/chat/completions", json=CHAT | {"stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    streamed = "".join(delta.get("reasoning") or "" for delta in deltas)
    assert streamed == TOKENIZER.decode(encode(THOUGHT)[:2])
