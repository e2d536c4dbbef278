"""Builds the grammar that holds a reply to its format and its tool choice."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from baton_core.errors import RequestError
from baton_gateway import jsontext, limits
from baton_gateway.calls.base import CallFormat
from baton_gateway.grammars import ebnf, patterns
from baton_gateway.grammars.budget import OverBudgetError
from baton_gateway.grammars.lark import Lark, Origin, either, regex, string
from baton_gateway.reasoning import ReasoningFormat
from baton_gateway.request import Conversation, OutputFormat, Tool

_BLANK_LINES = r"/\n{0,2}/"


def constraining_field(conversation: Conversation) -> str | None:
    """The request field that calls for a grammar, if one does."""
    choice = conversation.tool_choice
    tools = conversation.tools
    if output_format := _output_format(conversation):
        return output_format.field
    if choice.mode == "required" or any(tool.strict or not choice.permits(tool) for tool in tools):
        return "tools"
    return None


def loosened(conversation: Conversation) -> Conversation | None:
    """The same, with next to nothing left of the schemas that are not strict. None if it has none.

    Only a worker can tell that a grammar is beyond llguidance. It then enforces this one's.
    """
    tools = [
        tool if tool.strict else Tool(tool.definition | {"parameters": {"type": "object"}})
        for tool in conversation.tools
    ]
    output_format = conversation.output_format
    if output_format and output_format.kind == "json" and not output_format.strict:
        schema = output_format.value
        is_object = isinstance(schema, dict) and schema.get("type") == "object"
        output_format = replace(output_format, value={"type": "object"} if is_object else {})
    if (tools, output_format) == (list(conversation.tools), conversation.output_format):
        return None
    return replace(conversation, tools=tools, output_format=output_format)


def build_grammar(
    conversation: Conversation,
    call_format: CallFormat | None,
    control_tokens: Mapping[str, int],
    reasoning: ReasoningFormat | None,
    *,
    starts_thinking: bool,
    may_start_thinking: bool,
) -> str:
    """The whole output: free reasoning, then the answer or the calls."""

    def whole_output(lark: Lark, conversation: Conversation) -> str:
        answer, after_reasoning = _answers(lark, conversation, call_format)
        if reasoning is None:
            return answer
        reasoned = f"{lark.text(without=[reasoning.end], then=reasoning.end)} {after_reasoning}"
        if starts_thinking:
            return reasoned
        if may_start_thinking:
            return either([f"{lark.syntax(reasoning.start)} {reasoned}", answer])
        return answer

    return _within_budget(conversation, control_tokens, whole_output)


def open_block_grammar(
    conversation: Conversation, call_format: CallFormat, control_tokens: Mapping[str, int]
) -> str:
    """For a prompt that ends with the opening of a block of calls."""
    return _within_budget(
        conversation, control_tokens, lambda lark, each: _block(lark, each, call_format)
    )


def text_grammar(
    output_format: OutputFormat,
    control_tokens: Mapping[str, int],
    reasoning: ReasoningFormat | None,
    *,
    starts_thinking: bool,
) -> str:
    """For a prompt that is no conversation."""
    return build_grammar(
        Conversation([], output_format=output_format),
        None,
        control_tokens,
        reasoning,
        starts_thinking=starts_thinking,
        may_start_thinking=False,
    )


def _within_budget(
    conversation: Conversation,
    control_tokens: Mapping[str, int],
    start: Callable[[Lark, Conversation], str],
) -> str:
    """The grammar whose first rule `start` writes, with loosened schemas if it would be too big."""
    lark = Lark(control_tokens)
    try:
        return lark.grammar(start(lark, conversation))
    except OverBudgetError as error:
        if (loose := loosened(conversation)) is None:
            raise RequestError(str(error), constraining_field(conversation)) from None
        return _within_budget(loose, control_tokens, start)


def _output_format(conversation: Conversation) -> OutputFormat | None:
    return None if conversation.tool_choice.mode == "required" else conversation.output_format


def _answers(
    lark: Lark, conversation: Conversation, call_format: CallFormat | None
) -> tuple[str, str]:
    """What the whole output may be, and what may follow reasoning."""
    choice = conversation.tool_choice
    output_format = _output_format(conversation)
    openers = call_format.openers if call_format and conversation.tools else ()
    is_free = output_format is None and choice.mode == "auto"
    calls = []
    formatted = output_format and _formatted(lark, output_format)
    if call_format and any(map(choice.permits, conversation.tools)):
        leads = (
            lark.text(without=openers, then=each) if is_free else lark.text(_BLANK_LINES, then=each)
            for each in openers
        )
        opening = f"{either(leads)} {lark.syntax(call_format.after_opener)}"
        calls.append(lark.rule(f"{opening} {_block(lark, conversation, call_format)}"))
    if output_format is None:
        answer = either([lark.text(without=openers), *calls] if is_free else calls)
        return answer, answer
    # The parser drops line breaks after reasoning. Elsewhere, only JSON allows them.
    spaced = either([f"{lark.text(_BLANK_LINES)} {formatted}", *calls])
    return spaced if output_format.kind == "json" else either([str(formatted), *calls]), spaced


def _block(lark: Lark, conversation: Conversation, call_format: CallFormat) -> str:
    choice = conversation.tool_choice
    tools = list(filter(choice.permits, conversation.tools))
    return call_format.grammar(lark, tools, parallel=choice.parallel)


def _formatted(lark: Lark, output_format: OutputFormat) -> str:
    value = output_format.value
    field = output_format.field
    if (size := len(jsontext.dumps(value).encode())) > limits.SCHEMA_BYTES:
        raise RequestError(
            f"{field} takes {size} bytes, above the limit of {limits.SCHEMA_BYTES}.", field
        )
    try:
        match output_format.kind:
            case "json":
                origin = Origin(f"The schema in {field}", field, output_format.strict)
                return lark.json(lark.enforceable(value, origin), origin)
            case "regex":
                return lark.text(regex(patterns.whole(value)))
            case "choice":
                return lark.text(either(map(string, value)))
            case "ebnf":
                return lark.nested(ebnf.to_lark(value, lark.budget))
    except (patterns.PatternError, ebnf.EbnfError) as error:
        raise RequestError(f"{field} cannot be enforced: {error}.", field) from None
