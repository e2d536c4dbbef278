"""A streamed reply, against the same reply read whole."""

from contextlib import suppress
from functools import partial

from baton_cli.client.options import thinking_fields
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Refusal
from baton_cli.verify.conversations import TOOL
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import Probe
from baton_cli.verify.traces import TOP_LOGPROBS, Gap, output_gap
from baton_cli.verify.trials import run_cases

_LINES = 4
_REPLY_TOKENS = 32


async def streaming(probe: Probe) -> Finding:
    scored = {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
    # The most that the server takes, of what gives its parsers work.
    for fields in (scored | thinking_fields(True) | {"tools": [TOOL]}, scored, {}):
        with suppress(Refusal):
            cases = {"a chat": partial(_trial, probe, fields)}
            results = await run_cases(probe, cases, probe.tolerances.within)
            return results.finding("streamed and whole replies", "the gateway's stream or parser")
    raise Unchecked("the server refuses a plain chat")


async def _trial(probe: Probe, fields: Json) -> Gap:
    body = {"messages": probe.question(_LINES), "max_tokens": _REPLY_TOKENS, **fields}
    is_cached = "prefix cache" in probe.passed_checks
    whole = await probe.ask(body, prefix_cache=is_cached)
    streamed = await probe.ask(body | {"stream": True}, prefix_cache=is_cached)
    gap = output_gap(whole.positions, streamed.positions)
    if any(a.token != b.token for a, b in zip(whole.positions, streamed.positions, strict=False)):
        return gap  # the model went two ways, and the gap tells whether at a near tie
    expected = _parts(whole)
    found = _parts(streamed)
    for name in expected:
        if expected[name] != found[name]:
            return Gap(problem=f"its {name} is {expected[name]!r}, but streams as {found[name]!r}")
    return gap


def _parts(reply: Reply) -> Json:
    """A stream may have sent part of a call that the token limit then cut."""
    calls = [] if reply.finish_reason == "length" else reply.calls
    return {
        "reasoning": reply.reasoning.strip(),
        "content": reply.text.strip(),
        "calls": [(call.name, call.decoded_arguments) for call in calls],
        "finish reason": reply.finish_reason,
    }
