"""Costly requests: those that are known to have hurt others, and random ones at the limits."""

import json

from baton_gateway import limits
from baton_proto.v1.gateway_pb2 import GenerateRequest
from tests.abuse.clients import Load, call, post, raw

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
_POST = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\n"
# These leave room for a body's other fields.
_MANY = limits.VALUES - 50_000
_MANY_KEYS = limits.KEYS - 50_000


def chained_schema(length):
    def link(number):
        return {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{number}"}}}

    return link(0) | {"$defs": {f"d{n}": link(n + 1) for n in range(length)} | {f"d{length}": {}}}


def patterned_schema(patterns):
    properties = {f"^p{n}_[a-z]+$": {"type": "integer"} for n in range(patterns)}
    return {"type": "object", "patternProperties": properties}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def as_tools(*schemas):
    functions = [{"name": f"f{n}", "parameters": each} for n, each in enumerate(schemas)]
    return {"tools": [{"function": each} for each in functions], "tool_choice": "required"}


def known_loads(mesh):
    chat = {"messages": HELLO, "max_tokens": 4}
    text = {"prompt": "Hello", "max_tokens": 4}
    bias = dict.fromkeys(range(mesh.vocabulary), 1)
    too_many = dict.fromkeys(range(_MANY), 1)
    stops = {"prompt": ["Hello"] * 64, "stop_token_ids": [7] * 10**6}
    scored = {"prompt": "The cat sat on a mat. " * 45, "echo": True, "logprobs": 20, "n": 128}
    long_prompt = [50 + n % 997 for n in range(min(20_000, mesh.context - 8))]
    unfinished = _POST + b"content-length: 15000001\r\n\r\n"
    chain = chained_schema(1000)
    patterns = patterned_schema(600)
    yield Load("1,000 chained $defs", post(TEXT, text | as_format(chain)))
    yield Load("The same in a chat, whose prompt shows it", post(CHAT, chat | as_format(chain)))
    yield Load("The same as a tool", post(CHAT, chat | as_tools(chain)))
    yield Load("600 patternProperties", post(TEXT, text | as_format(patterns)), 14, 3)
    yield Load("A bias for each token, n 128", post(TEXT, text | {"logit_bias": bias, "n": 128}))
    yield Load("A million stop tokens, 64 prompts", post(TEXT, text | stops), 6, 3)
    yield Load("A million keys", post(TEXT, text | {"logit_bias": too_many}), 2)
    yield Load("The same over gRPC", call(GenerateRequest(sampling={"logit_bias": too_many})), 6)
    yield Load("A header of 128 MiB", raw(_POST + b"cookie: ", 135))
    yield Load("Unfinished bodies of 15 MB", raw(unfinished, 15), 40, 5)
    yield Load("echo, logprobs 20, n 128", post(TEXT, text | scored))
    yield Load("1,024 choices", post(TEXT, {"prompt": ["Hello"] * 8, "n": 128}))
    yield Load("A long prompt", post(TEXT, text | {"prompt": long_prompt}))


def random_load(rng, mesh):
    """A request to any route with a few fields at, or just past, their limits."""
    route = rng.choice([CHAT, CHAT, TEXT, TEXT, TEXT, RESPONSES, MESSAGES, "/tokenize", "gRPC"])
    body, fields = _fields_of(route, rng, mesh.vocabulary, mesh.context)
    names = rng.sample(sorted(fields), rng.randint(1, min(5, len(fields))))
    for name in names:
        body |= fields[name]()
    send = call(GenerateRequest(**body)) if route == "gRPC" else post(route, body)
    name = f"{route}: {', '.join(names)}"
    return Load(name, send, rng.choice([1, 1, 2, 6]), rng.choice([0.3, 2, 5]), is_known=False)


def _fields_of(route, rng, vocabulary, context):
    """A route's plainest body, and ways to change it."""

    def near(limit):
        return rng.choice([limit, limit, limit, limit // 2, limit // 16, limit + 1])

    def ids(count):
        start = rng.randrange(vocabulary)
        return [(start + 7 * n) % vocabulary for n in range(count)]

    def keys():
        return range(near(rng.choice([_MANY_KEYS, _MANY_KEYS, _MANY])))

    def words(size):
        unit = rng.choice(["a", " ", "the cat ", "缓存🚀", "<｜User｜>", '\\"', "\n"])
        return unit * (size // len(json.dumps(unit, ensure_ascii=False)[1:-1].encode()))

    def stops():
        length = limits.STOP_LENGTH - 2
        return [f"{rng.choice('a ') * length}{n}" for n in range(near(limits.STOP_STRINGS))]

    def schema():
        return rng.choice(
            [
                lambda: chained_schema(near(1000)),
                lambda: patterned_schema(near(600)),
                lambda: {"enum": [f"value {n}" for n in range(near(16_000))]},
                lambda: {"type": "array", "minItems": near(10**6)},
                lambda: {"type": "object", "properties": {f"p{n}": {} for n in range(near(9000))}},
            ]
        )()

    def turns():
        roles = ("user", "assistant")
        return [{"role": roles[n % 2], "content": "a"} for n in range(near(limits.MESSAGES))]

    def said(content):
        return [{"role": "user", "content": content}]

    def calls():
        arguments = json.dumps({"a": [[]] * near(6500)}, separators=(",", ":"))
        made = [{"function": {"name": "f", "arguments": arguments}}] * 40
        return [*HELLO, {"role": "assistant", "tool_calls": made}]

    def tools(key, **extra):
        return [{"name": f"f{n}", key: {}, **extra} for n in range(near(limits.TOOLS))]

    huge = limits.BODY_BYTES - (3 << 20)
    streaming = {"stream": lambda: {"stream": True}}
    completing = streaming | {
        "n": lambda: {"n": near(limits.CHOICES)},
        "long reply": lambda: {"max_tokens": near(context // 2), "ignore_eos": True},
        "min_tokens": lambda: {"min_tokens": context // 4, "max_tokens": context // 4},
        "stop": lambda: {"stop": stops(), "include_stop_str_in_output": rng.random() < 0.5},
        "stop ids": lambda: {"stop_token_ids": ids(near(_MANY))},
        "bias": lambda: {"logit_bias": dict.fromkeys(ids(near(vocabulary)), 1)},
        "bad bias": lambda: {"logit_bias": {f"{n}x": 1 for n in keys()}},
        "penalties": lambda: {"repetition_penalty": 2, "presence_penalty": 2, "top_p": 0.99},
        "prompt_logprobs": lambda: {"prompt_logprobs": near(20)},
        "token ids": lambda: {"return_token_ids": True},
        "schema": lambda: as_format(schema()),
        "regex": lambda: {"regex": f"(a|b)*a(a|b){{{near(2000)}}}"},
        "choice": lambda: {"guided_choice": [f"c{n}" for n in range(near(20_000))]},
    }
    chatting = {
        "long text": lambda: {"messages": said(words(near(context // 2)))},
        "huge text": lambda: {"messages": said(words(near(huge)))},
        "turns": lambda: {"messages": turns()},
        "parts": lambda: {"messages": said([{"type": "text", "text": "a"}] * near(130_000))},
    }
    chat = {
        "bare parts": lambda: {"messages": said([""] * near(_MANY))},
        "calls": lambda: {"messages": calls()},
        "tools": lambda: as_tools(*[{}] * near(limits.TOOLS)),
        "hard tools": lambda: as_tools(*(schema() for _ in range(rng.choice([1, 8])))),
        "logprobs": lambda: {"logprobs": True, "top_logprobs": near(20)},
    }
    text = {
        "long prompt": lambda: {"prompt": ids(near(context // 2))},
        "prompts": lambda: {"prompt": [ids(rng.choice([1, 900]))] * near(limits.SEQUENCES)},
        "texts": lambda: {"prompt": [words(near(huge) // 512)] * 512},
        "huge text": lambda: {"prompt": words(near(huge))},
        "echo": lambda: {"echo": True, "logprobs": near(20)},
        "logprobs": lambda: {"logprobs": near(20)},
    }
    responses = streaming | {
        "turns": lambda: {"input": turns()},
        "long turns": lambda: {"input": said(words(near(huge) // 2000)) * 2000},
        "huge text": lambda: {"instructions": words(near(huge))},
        "truncation": lambda: {"truncation": "auto"},
        "tools": lambda: {"tools": tools("parameters", type="function")},
        "schema": lambda: {"text": {"format": {"type": "json_schema", "schema": schema()}}},
        "metadata": lambda: {"metadata": {f"{n}": rng.choice(["", 0]) for n in keys()}},
    }
    messages = streaming | {
        "long reply": lambda: {"max_tokens": 10**9},
        "stop": lambda: {"stop_sequences": stops()},
        "tools": lambda: {"tools": tools("input_schema")},
    }
    remote = {
        "long prompt": lambda: {"tokens": {"ids": ids(near(context // 2))}},
        "huge prompt": lambda: {"tokens": {"ids": [5] * near(huge)}},
        "huge text": lambda: {"text": words(near(huge))},
        "turns": lambda: {"chat": {"messages": turns()}},
        "bias": lambda: {"sampling": {"logit_bias": dict.fromkeys(range(near(_MANY)), 1)}},
        "stop": lambda: {"stop": stops()},
        "logprobs": lambda: {"logprobs": near(20), "prompt_logprobs": near(20)},
    }
    by_route = {
        CHAT: ({"messages": HELLO, "max_tokens": 4}, completing | chatting | chat),
        TEXT: ({"prompt": "Hello", "max_tokens": 4}, completing | text),
        RESPONSES: ({"input": "Hello", "max_output_tokens": 4}, responses),
        MESSAGES: ({"messages": HELLO, "max_tokens": 4}, chatting | messages),
        "/tokenize": ({"messages": HELLO}, chatting | chat),
        "gRPC": ({"text": "Hello", "max_tokens": 4}, remote),
    }
    return by_route[route]
