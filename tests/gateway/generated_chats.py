"""Chat requests drawn at random: tool loops, reasoning, efforts and awkward text."""

import json
import random

from tests.gateway.samples import SCHEMAS

_WORDS = (
    "Hi",
    "größe",
    "你好",
    "🙂",
    "a<b",
    "&amp;",
    '"q"',
    "\\n",
    "{x}",
    "%s",
    "\n",
    "  ",
    "1.50",
)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def draw_chat(seed, *, plain=False):
    """With `plain`, only what every template has a place for."""
    return _Chat(random.Random(seed), plain).body()


class _Chat:
    def __init__(self, rng, plain):
        self.rng = rng
        self.plain = plain
        self.names = rng.sample(["choices", "nested", "references"], rng.randint(0, 3))
        self.calls_made = 0

    def body(self):
        messages = [self.said("system")] if self.chance(0.6) else []
        for _ in range(self.rng.randint(0, 3)):
            messages += [*self.inputs(), *self.tool_loop(), self.reply()]
        messages += [*self.inputs(), *self.tool_loop()]
        body = {"messages": messages}
        if self.names:
            body["tools"] = [self.tool(name) for name in self.names]
        return body if self.plain else body | self.options(messages)

    def options(self, messages):
        options = {}
        if self.chance(0.5):
            options["thinking"] = {"type": self.rng.choice(["enabled", "disabled"])}
        if self.chance(0.5):
            options["reasoning_effort"] = self.rng.choice(_EFFORTS)
        if self.names and self.chance(0.4):
            named = {"type": "function", "function": {"name": self.rng.choice(self.names)}}
            options["tool_choice"] = self.rng.choice(["auto", "none", "required", named])
        if self.chance(0.15):
            messages[0]["content"] = "Answer in JSON."
            options["response_format"] = {"type": "json_object"}
        elif self.chance(0.1):
            messages.append(self.reply() | {"prefix": True})
        return options

    def inputs(self):
        extra = [] if self.plain else self.rng.choices(["user", "system", "latest_reminder"], k=2)
        return [self.said(role) for role in ["user", *extra[: self.rng.choice([0, 0, 1, 2])]]]

    def tool_loop(self):
        messages = []
        while self.names and self.chance(0.4):
            calls = [self.call() for _ in range(self.rng.randint(1, 3))]
            content = self.text() if self.chance(0.4) else ""
            results = [self.said("tool") | {"tool_call_id": call["id"]} for call in calls]
            if not self.plain:
                self.rng.shuffle(results)
            messages += [self.reply() | {"content": content, "tool_calls": calls}, *results]
        return messages

    def said(self, role):
        if not self.plain and role != "latest_reminder" and self.chance(0.2):
            return {"role": role, "content": [{"type": "text", "text": self.text()} for _ in "ab"]}
        return {"role": role, "content": self.text()}

    def reply(self):
        reasoning = {"reasoning_content": self.text()} if self.chance(0.7) else {}
        return {"role": "assistant", "content": self.text(), **reasoning}

    def call(self):
        name = self.rng.choice(self.names)
        arguments = {key: self.value() for key in self.rng.sample("abcé", self.rng.randint(0, 3))}
        text = json.dumps(arguments, ensure_ascii=self.chance(0.5))
        # Kimi's form, so that its template is given the ids that Baton would write.
        call_id = f"functions.{name}:{self.calls_made}"
        self.calls_made += 1
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}

    def tool(self, name):
        described = {"description": self.text()} if self.chance(0.7) else {}
        function = {"name": name, **described, "parameters": SCHEMAS[name]}
        return {"type": "function", "function": function}

    def value(self, depth=0):
        scalars = [self.text(), self.text(), "", None, True, -7, 2**40, 0.25, 3.0]
        if depth < 2 and self.chance(0.3):
            return self.rng.choice([[], {}, [self.value(depth + 1)], {"k": self.value(depth + 1)}])
        return self.rng.choice(scalars)

    def text(self):
        return "x" + " ".join(self.rng.choices(_WORDS, k=self.rng.randint(0, 4)))

    def chance(self, probability):
        return self.rng.random() < probability
