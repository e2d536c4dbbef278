"""DeepSeek-V4, whose prompts are those of DeepSeek's own `deepseek-recipe` package."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from baton_core.errors import RequestError
from baton_gateway import jsontext
from baton_gateway.calls.dsml import DsmlV4
from baton_gateway.families.base import Family
from baton_gateway.families.deepseek_tokens import (
    ASSISTANT,
    BOS,
    CONTROL_TOKENS,
    EOS,
    RESPONSE_FORMAT,
    USER,
)
from baton_gateway.reasoning import THINK_TAGS
from baton_gateway.request import Conversation, Message, OutputFormat

LATEST_REMINDER = "<｜latest_reminder｜>"

_DSML = DsmlV4()
_BLANK_LINE = "\n\n"
_HIGH_EFFORT = """\
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
_MAX_EFFORT = """\
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered.

"""
_EFFORTS = {
    "none": _HIGH_EFFORT,  # only if a more specific switch has turned thinking on
    "minimal": "",
    "low": "",
    "medium": _HIGH_EFFORT,
    "high": _HIGH_EFFORT,
    "xhigh": _HIGH_EFFORT,
    "max": _MAX_EFFORT,
    "ultra": _MAX_EFFORT,
}
_ANY_JSON_OBJECT = (
    "\n\nYou are a helpful assistant designed to output JSON.\n"
    "## Response Format:\n\nReply with JSON object ONLY."
)
_TASKS = ("action", "authority", "domain", "query", "title")


class Encoder:
    def render(self, conversation: Conversation) -> str:
        if conversation.thinking is None:
            conversation = replace(conversation, thinking=conversation.effort != "none")
        return "".join(_render(conversation))


FAMILY = Family(
    name="deepseekv4",
    model_types=frozenset({"deepseek_v4"}),
    architectures=frozenset({"DeepseekV4ForCausalLM"}),
    encoder=Encoder(),
    call_format=_DSML,
    reasoning=THINK_TAGS,
    control_tokens=CONTROL_TOKENS,
    part_separator=_BLANK_LINE,
)


def _render(conversation: Conversation) -> Iterator[str]:
    instructions, turns = _split_off_instructions(conversation.messages)
    tools = _tools_section(conversation)
    yield BOS
    if conversation.thinking:
        yield _effort_paragraph(conversation.effort or "high")
    yield _BLANK_LINE.join(filter(None, instructions))
    if not any(message.lists_tools for message in turns):
        yield tools
    yield _format_section(conversation.output_format)

    task = ""  # of the message before
    for is_reply, run in groupby(turns, key=lambda message: message.role == "assistant"):
        messages = list(run)
        if not is_reply:
            yield from _render_inputs(messages, tools)
            task = messages[-1].task
            continue
        for message in messages:
            yield from _render_reply(conversation, message, task)
            task = message.task
    if conversation.ending == "reply":
        yield _reply_opening(task, thinks=bool(conversation.thinking))
        if conversation.tool_choice.mode == "required" and not conversation.thinking:
            yield _BLANK_LINE + _DSML.opening


def _split_off_instructions(messages: Sequence[Message]) -> tuple[list[str], list[Message]]:
    """System messages all move to the front. A developer's count as such only before any turn."""
    instructions = []
    turns: list[Message] = []
    for message in messages:
        is_opening = message.kind == "developer" and not turns and not message.lists_tools
        if message.role == "system" and (message.kind == "system" or is_opening):
            instructions.append(message.content)
        else:
            turns.append(message)
    return instructions, turns


def _effort_paragraph(effort: str) -> str:
    if effort not in _EFFORTS:
        raise RequestError(
            f"The reasoning effort is one of {', '.join(_EFFORTS)}, not {effort[:64]!r}.",
            "reasoning_effort",
        )
    return _EFFORTS[effort]


def _tools_section(conversation: Conversation) -> str:
    named = conversation.tool_choice.name
    shown = [tool for tool in conversation.tools if named in (None, tool.name)]
    return _BLANK_LINE + _DSML.describe(shown) if shown else ""


def _format_section(output: OutputFormat | None) -> str:
    if output is None or output.kind != "json":
        return ""
    if not output.has_schema:
        return _ANY_JSON_OBJECT
    return RESPONSE_FORMAT.format(jsontext.dumps(output.value))


def _render_inputs(messages: Sequence[Message], tools: str) -> Iterator[str]:
    """All that came since the assistant last spoke. Results and users' words share one turn."""
    for is_reminder, run in groupby(messages, key=lambda each: each.kind == "latest_reminder"):
        if is_reminder:
            yield from (LATEST_REMINDER + message.content for message in run)
        else:
            yield USER + _user_turn(list(run), tools)


def _user_turn(messages: Sequence[Message], tools: str) -> str:
    results = [message for message in messages if message.role == "tool"]
    results.sort(key=lambda result: result.call_id)  # like the calls
    paragraphs = [f"<tool_result>{result.content}</tool_result>" for result in results]
    if said := [_user_text(message, tools) for message in messages[len(results) :]]:
        paragraphs.append(_BLANK_LINE.join(filter(None, said)))
    return _BLANK_LINE.join(paragraphs)


def _user_text(message: Message, tools: str) -> str:
    if message.kind == "reminder":
        return f"<system-reminder>\n{message.content}\n</system-reminder>"
    return message.content + tools if message.lists_tools else message.content


def _render_reply(conversation: Conversation, message: Message, task: str) -> Iterator[str]:
    """Past reasoning is kept only beside tools, and then all of it."""
    ends_prompt = conversation.ending != "reply" and message is conversation.messages[-1]
    is_open = ends_prompt and conversation.ending == "continue"
    thinks = bool(conversation.thinking and (conversation.tools or ends_prompt))
    yield _reply_opening(task, thinks=thinks)
    if thinks and not task:
        still_reasons = is_open and not message.content
        yield message.reasoning if still_reasons else message.reasoning + THINK_TAGS.end
    yield message.content
    if message.calls:
        yield _DSML.write(sorted(message.calls, key=lambda call: call.id))
    if not is_open:
        yield EOS


def _reply_opening(task: str, *, thinks: bool) -> str:
    """A task's token asks for a short answer of a fixed kind, such as a title."""
    opening = ASSISTANT + (THINK_TAGS.start if thinks else THINK_TAGS.end)
    if not task:
        return opening
    if task not in _TASKS:
        raise RequestError(
            f"A message's task is one of {', '.join(_TASKS)}, not {task[:64]!r}.", "messages"
        )
    token = f"<｜{task}｜>"
    return opening + token if task == "action" else token
