"""Tool-call accuracy: the right functions, with arguments exact in value and in type."""

import json
import random
from collections.abc import Callable, Iterable

from baton_cli.client.reply import Json, Reply
from baton_cli.evaluation.tasks.base import Answer, EvalTask, Question, Selection

_Calls = list[tuple[str, object]]

_CITIES = ("Oslo", "Lima", "Nairobi", "Hanoi", "Perth", "Quito", "Dakar", "Riga", "Osaka", "Cairo")
_NAMES = ("parser", "router", "cache", "worker", "ledger", "sampler", "index", "queue")
_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}


def _tool(name: str, description: str, **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


_TOOLS = (
    _tool("get_weather", "Get today's weather in one city.", city=_STRING),
    _tool("read_file", "Read the first lines of a file.", path=_STRING, lines=_INTEGER),
    _tool("track_parcel", "Find a parcel by its code.", code=_STRING),
    _tool("switch_lamp", "Turn a lamp on or off.", lamp=_INTEGER, on={"type": "boolean"}),
    _tool("close_tickets", "Close some tickets.", tickets={"type": "array", "items": _INTEGER}),
    _tool("search_code", "Search the source for an exact text.", text=_STRING),
    _tool("list_alarms", "List the alarms that are set."),
)


def _plain(rng: random.Random) -> tuple[str, _Calls]:
    path = f"src/{rng.choice(_NAMES)}.py"
    lines = rng.randrange(5, 200)
    return f"Show the first {lines} lines of {path}", [
        ("read_file", {"path": path, "lines": lines})
    ]


def _digits(rng: random.Random) -> tuple[str, _Calls]:
    code = str(rng.randrange(10**5, 10**8))
    return f"Where is the parcel with the code {code}?", [("track_parcel", {"code": code})]


def _boolean(rng: random.Random) -> tuple[str, _Calls]:
    lamp = rng.randrange(1, 40)
    state = rng.choice(["on", "off"])
    return f"Turn lamp {lamp} {state}.", [("switch_lamp", {"lamp": lamp, "on": state == "on"})]


def _list(rng: random.Random) -> tuple[str, _Calls]:
    tickets = sorted(rng.sample(range(100, 1000), 3))
    text = "Close tickets {}, {} and {}, all at once.".format(*tickets)
    return text, [("close_tickets", {"tickets": tickets})]


def _markup(rng: random.Random) -> tuple[str, _Calls]:
    text = f'<a id="{rng.choice(_NAMES)}">café & {rng.randrange(100)}</a>'
    return f"Search the source for exactly this line:\n{text}", [("search_code", {"text": text})]


def _no_arguments(rng: random.Random) -> tuple[str, _Calls]:
    return f"I fly to {rng.choice(_CITIES)} soon. Which alarms are set?", [("list_alarms", {})]


def _parallel(rng: random.Random) -> tuple[str, _Calls]:
    cities = rng.sample(_CITIES, 2)
    text = "Get the weather in {} and in {}, both at once.".format(*cities)
    return text, [("get_weather", {"city": city}) for city in cities]


# Each is a place where parsers have gone wrong.
_KINDS: dict[str, Callable[[random.Random], tuple[str, _Calls]]] = {
    "plain": _plain,
    "digits as a string": _digits,
    "boolean": _boolean,
    "list": _list,
    "quotes and markup": _markup,
    "no arguments": _no_arguments,
    "two calls": _parallel,
}


class ToolCalls(EvalTask):
    flags = frozenset({"seed"})
    when_unanswered = (
        "The reply has no call. If the saved text holds one, the server's --tool-call-parser "
        "does not match its chat template."
    )

    def questions(self, selection: Selection) -> list[Question]:
        questions = []
        for number in selection.numbers:
            kind = list(_KINDS)[number % len(_KINDS)]
            text, calls = _KINDS[kind](random.Random(f"{selection.seed or 0}/{number}"))
            questions.append(Question(str(number), text, _spelled(calls), kind, tools=_TOOLS))
        return questions

    def answer(self, reply: Reply) -> Answer | None:
        calls = [(call.name, call.decoded_arguments) for call in reply.calls]
        return Answer(_spelled(calls), reply.finish_reason != "length") if calls else None


def _spelled(calls: Iterable[tuple[str, object]]) -> str:
    """The same for any order of calls and of keys, and different for 1, "1" and true."""
    spellings = (
        f"{name}({json.dumps(arguments, sort_keys=True, ensure_ascii=False)})"
        for name, arguments in calls
    )
    return " ".join(sorted(spellings))
