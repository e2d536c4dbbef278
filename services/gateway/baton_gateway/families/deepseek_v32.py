"""DeepSeek-V3.2, which comes with a prompt encoder instead of a chat template."""

from collections.abc import Iterator, Sequence

from baton_gateway import jsontext
from baton_gateway.calls.dsml import DsmlV32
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
from baton_gateway.request import Conversation, Message

_DSML = DsmlV32()


class Encoder:
    def render(self, conversation: Conversation) -> str:
        return "".join(_render(conversation))


FAMILY = Family(
    name="deepseekv32",
    model_types=frozenset({"deepseek_v32"}),
    architectures=frozenset({"DeepseekV32ForCausalLM"}),
    encoder=Encoder(),
    call_format=_DSML,
    reasoning=THINK_TAGS,
    control_tokens=CONTROL_TOKENS,
)


def _render(conversation: Conversation) -> Iterator[str]:
    messages = list(conversation.messages)
    yield BOS
    if messages[0].role == "system":
        yield messages.pop(0).content
    if conversation.tools:
        yield "\n\n" + _DSML.describe(conversation.tools)
    if (output := conversation.output_format) and output.kind == "json":
        yield RESPONSE_FORMAT.format(jsontext.dumps(output.value))

    # Reasoning is kept through a tool loop, and dropped once the user speaks again.
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=-1)
    inputs: list[Message] = []  # since the assistant's last turn
    has_replied = False
    for index, message in enumerate(messages):
        if message.role != "assistant":
            inputs.append(message)
            continue
        thinks = bool(conversation.thinking) and index > last_user
        is_open = conversation.ending == "continue" and index == len(messages) - 1
        if inputs or is_open or not has_replied:
            yield from _render_inputs(inputs, thinks=thinks)
            if thinks:
                still_reasons = is_open and not message.content
                yield message.reasoning if still_reasons else message.reasoning + THINK_TAGS.end
        yield message.content + (_DSML.write(message.calls) if message.calls else "")
        if not is_open:
            yield EOS
        inputs = []
        has_replied = True
    if conversation.ending != "continue":
        *rendered, role, think_tag = _render_inputs(inputs, thinks=bool(conversation.thinking))
        yield from rendered if conversation.ending == "closed" else (*rendered, role, think_tag)


def _render_inputs(inputs: Sequence[Message], *, thinks: bool) -> Iterator[str]:
    """All that came since the assistant last spoke, then its role token and a think tag.

    DeepSeek's encoder opens an assistant turn after every user message, so it has the model say
    nothing to the first of two, and speak a late system message itself. Here they share one turn.
    """
    results = [message for message in inputs if message.role == "tool"]
    others = inputs[len(results) :]
    first_user = next((i for i, each in enumerate(others) if each.role == "user"), len(others))
    notes = others[:first_user]
    turn = others[first_user:]
    if results:
        listed = "".join(f"\n<result>{result.content}</result>" for result in results)
        yield f"\n\n<function_results>{listed}\n</function_results>\n\n"
    yield from (note.content + ("\n\n" if results else "") for note in notes)
    if turn:
        yield USER + "\n\n".join(message.content for message in turn)
    yield ASSISTANT if turn or not results else ""
    yield THINK_TAGS.start if thinks else THINK_TAGS.end
