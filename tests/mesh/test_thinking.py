"""A thinking budget on the trained V3.2, with drafts and a failover, through official clients."""

import asyncio
import json

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from tests.gateway.harness import encode, gateway
from tests.mesh.local import Brake, started
from tools.recall_model.task import draw_case

CASE = draw_case(3)
FUNCTION = CASE.tools[0]["function"]
BUDGET = 5


async def through_chat(url):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        reply = await client.chat.completions.create(
            model="",
            messages=CASE.messages,
            tools=CASE.tools,
            tool_choice="required",
            temperature=0,
            reasoning_effort="high",
            extra_body={"thinking_token_budget": BUDGET},
        )
    assert reply.usage.completion_tokens_details.reasoning_tokens == BUDGET
    message = reply.choices[0].message
    return message.reasoning_content, json.loads(message.tool_calls[0].function.arguments)


async def through_responses(url):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        reply = await client.responses.create(
            model="",
            input=CASE.messages,
            tools=[{"type": "function", **FUNCTION}],
            tool_choice="required",
            temperature=0,
            reasoning={"effort": "high"},
            extra_body={"thinking_token_budget": BUDGET},
        )
    assert reply.usage.output_tokens_details.reasoning_tokens == BUDGET
    reasoning, call = reply.output
    return reasoning.content[0].text, json.loads(call.arguments)


async def through_messages(url):
    tool = {name: FUNCTION[name] for name in ("name", "description")}
    async with AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        reply = await client.messages.create(
            model="",
            max_tokens=200,
            messages=CASE.messages,
            tools=[tool | {"input_schema": FUNCTION["parameters"]}],
            tool_choice={"type": "any"},
            thinking={"type": "enabled", "budget_tokens": BUDGET},
            extra_body={"temperature": 0},
        )
    thinking, call = reply.content
    return thinking.thinking, call.input


@pytest.mark.parametrize("ask", [through_chat, through_responses, through_messages])
async def test_the_budget_gives_the_same_call_with_drafts_and_across_failovers(ask):
    async with started("decode") as workers, gateway(*workers) as http:
        reasoning, arguments = plain = await ask(str(http.base_url))
    assert CASE.reasoning.startswith(reasoning) and len(encode(reasoning)) == BUDGET
    assert arguments.keys() == {"key", "value"}

    for tokens in 1, BUDGET + 4:  # before the cut, and after it
        async with (
            started("decode", "decode", speculative_algorithm="EAGLE") as workers,
            gateway(*workers, failover_timeout=30) as http,
        ):
            brake = Brake(workers, tokens)
            asking = asyncio.create_task(ask(str(http.base_url)))
            await (await brake.stopped).stop()
            assert await asking == plain
            assert sum(worker.status.accepted_tokens for worker in workers)
