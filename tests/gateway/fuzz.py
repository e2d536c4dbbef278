"""Feeds the parsers mangled output. For a long run: python -m tests.gateway.fuzz SECONDS [SEED]"""

import json
import random
import re
import sys
import time
from pathlib import Path

from baton_gateway.events import CallEnd, CallStart, Piece, Reply
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.reasoning import THINK_TAGS
from baton_gateway.request import Call, Tool
from tests.gateway.samples import CALL_FORMATS

CASES_FILE = Path(__file__).parent / "data" / "parser-cases.jsonl"
CASES = [json.loads(line) for line in CASES_FILE.read_bytes().splitlines()]

_JSON_CALL = '{"name": "read_file", "arguments": {"path": "a \\" b", "limit": [1, {}]}}'
_CALL = Call("", "read_file", {"path": "a b", "limit": 40})
_SEEDS = [
    *CASES,
    CASES[0] | {"format": "hermes", "output": f"Hm.\n<tool_call>\n{_JSON_CALL}\n</tool_call>" * 2},
    *(
        CASES[0] | {"format": name, "output": CALL_FORMATS[name].write([_CALL, _CALL])}
        for name in ("deepseekv4", "glm47", "kimi_k2")
    ),
    CASES[0] | {"format": "granite", "output": f"<|tool_call|>[{_JSON_CALL}, {_JSON_CALL}]"},
    CASES[0]
    | {"format": "granite", "output": '<tool_call>[{"arguments": {}, "name": "read_file"}]'},
]
_DSML_WITHOUT_CONTENT = re.compile(r"</｜DSML｜[^<>]*>|<｜DSML｜\w*calls>|</\w*calls>")
_NOISE = [
    *"<>/\\\"'{}[],:=`\n \t\x00é🚀｜",
    *("```", "```json\n", "<think>", "</think>", "｜DSML｜", "</parameter>", "\\ud83d", "1e999"),
    *('"arguments"', '"name"', ' string="false"', "null", "NaN", "[" * 80),
    *(
        tag
        for each in CALL_FORMATS.values()
        for tag in (*each.openers, *each.malformed_openers, *each.control_tokens)
    ),
]


def parse(syntax, pieces, truncated=False):
    """Reasoning, content and calls, after checking that the events make a well-formed stream."""
    parser = Parser(syntax)
    events = [event for piece in pieces for event in parser.feed(piece)]
    events += parser.finish(truncated=truncated)
    in_call = False
    for event in events:
        if isinstance(event, CallEnd) or (isinstance(event, Piece) and event.kind == "call"):
            assert in_call
        else:
            in_call = isinstance(event, CallStart)
        in_call &= not isinstance(event, CallEnd)
    reply = Reply(events)
    calls = [(call.name, json.loads(call.text)) for call in reply.calls]
    assert all(isinstance(arguments, dict) for _, arguments in calls)
    return reply.joined("reasoning"), reply.joined("text"), calls


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def _mangle(text, rng):
    for _ in range(rng.randint(0, 4)):
        other = rng.choice(_SEEDS)["output"]
        start = rng.randint(0, len(other))
        at = rng.randint(0, len(text))
        insertion = rng.choice(["", rng.choice(_NOISE), other[start : start + 60], other])
        text = text[:at] + insertion + text[at + rng.choice([0, 0, 1, 6, 30]) :]
    return text if rng.random() < 0.7 else text[: rng.randint(0, len(text))]


def check(seed):
    """Nothing crashes, splits change nothing, and a reply without calls loses no text."""
    rng = random.Random(seed)
    case = rng.choice(_SEEDS)
    syntax = Syntax(
        CALL_FORMATS[case["format"] if rng.random() < 0.9 else rng.choice(list(CALL_FORMATS))],
        [Tool(tool["function"]) for tool in case["tools"]],
        reasoning=THINK_TAGS,
        starts_thinking=rng.random() < 0.3,
        constrained=rng.random() < 0.1,
    )
    output = _mangle(case["output"], rng)
    truncated = rng.random() < 0.3
    reasoning, content, calls = whole = parse(syntax, [output], truncated)
    assert parse(syntax, output, truncated) == whole, (seed, output)
    assert parse(syntax, split(output, rng), truncated) == whole, (seed, output)
    if not (calls or truncated):
        assert _words(reasoning + content) == _words(output) or "think>" in output, seed


def _words(text):
    return _DSML_WITHOUT_CONTENT.sub("", "".join(text.split()))


if __name__ == "__main__":
    seed = first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    deadline = time.monotonic() + float(sys.argv[1])
    slowest = 0.0
    while time.monotonic() < deadline:
        began = time.process_time()
        check(seed)
        seed = seed + 1
        slowest = max(slowest, time.process_time() - began)
    print(f"{seed - first} outputs, the slowest in {slowest * 1000:.0f} ms")
