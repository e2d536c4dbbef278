"""Takes a request through the gateway's planning to a worker's masks, on several vocabularies."""

import copy
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from baton_core.generation import Delta, FinishReason
from baton_core.settings import Settings
from baton_decode.grammars.constraint import Grammars
from baton_gateway import planning
from baton_gateway.dialects.chat import ChatRequest
from baton_gateway.events import Reply
from baton_gateway.model import Model
from baton_gateway.output.processor import OutputProcessor
from baton_gateway.request import Call
from tests.gateway.harness import HELLO, V32
from tests.gateway.samples import CALL_FORMATS, function

# V4's tokenizer is DeepSeek's own. V3.2's differs in that it flags ｜DSML｜ as special.
VOCABULARIES = ("small", "deepseek", "deepseek-flagged")
TAGGED_FORMATS = ("glm47", "kimi_k2")  # their tags are tokens that DeepSeek's vocabulary lacks
# Where a schema can stand.
PLACES = ("response_format", *(name for name in CALL_FORMATS if name not in TAGGED_FORMATS))


def vocabulary_fixture(*names):
    @pytest.fixture(params=names)
    def vocabulary(request):
        if request.param == "small":
            return small_vocabulary()
        public_data = request.getfixturevalue("public_data")
        if request.param == "tagged":
            return tagged_vocabulary(public_data)
        return deepseek_vocabulary(public_data, request.param == "deepseek-flagged")

    return vocabulary


@cache
def small_vocabulary():
    return Vocabulary(V32)


@cache
def deepseek_vocabulary(public_data, flags_dsml):
    tokenizer = json.loads((public_data / "deepseek-v4" / "tokenizer.json").read_bytes())
    for token in tokenizer["added_tokens"]:
        token["special"] |= flags_dsml and token["content"] == "｜DSML｜"
    return _vocabulary_of(tokenizer, public_data)


@cache
def tagged_vocabulary(public_data):
    """DeepSeek's, with a token for each tag of GLM's and Kimi's, as their own have."""
    tokenizer = json.loads((public_data / "deepseek-v4" / "tokenizer.json").read_bytes())
    spare = [token for token in tokenizer["added_tokens"] if "place▁holder" in token["content"]]
    tags = [tag for name in TAGGED_FORMATS for tag in CALL_FORMATS[name].control_tokens]
    for token, tag in zip(spare, tags, strict=False):
        tokenizer["model"]["vocab"].pop(token["content"], None)
        token.update(content=tag, special=tag.startswith("<|"))
    return _vocabulary_of(tokenizer, public_data)


def _vocabulary_of(tokenizer, public_data):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "config.json").symlink_to(public_data / "deepseek-v3.2" / "config.json")
        return Vocabulary(folder)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def allows(mask, token):
    return bool(mask[token >> 3] >> (token & 7) & 1)


def written(place, arguments):
    """An object as a model writes it there."""
    if place == "response_format":
        return json.dumps(arguments, ensure_ascii=False)
    return CALL_FORMATS[place].write([Call("", "f", arguments)])


class Vocabulary:
    def __init__(self, folder):
        self.model = Model(Settings.load(model_path=str(folder)))
        self.encode = self.model.tokenizer.encode
        [self.eos] = self.model.eos_tokens
        self.grammars = Grammars(folder, self.model.vocab_size, self.model.eos_tokens)
        assert self.grammars.tokenizer.vocab_size == self.model.vocab_size
        # A walk that never favoured these would seldom leave a string or the reasoning.
        closers = ('"', "}", "]", "<", "/", "｜DSML｜", "</think>")
        self._closers = [*(self.encode(text)[0] for text in closers), self.eos]

    def plan(self, call_format="deepseekv32", **body):
        model = copy.copy(self.model)
        model.call_format = CALL_FORMATS[call_format]
        body = ChatRequest.model_validate({"messages": HELLO, **body})
        [plan] = planning.plan(body.request_for([body.conversation()]), model, 10**6).prompts
        return plan

    def plan_with(self, schema, place, strict=True, **body):
        if place == "response_format":
            given = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
            return self.plan(response_format=given, **body)
        tools = [function("f", schema, strict=strict)]
        return self.plan(place, tools=tools, tool_choice="required", **body)

    def compile(self, plan):
        return self.grammars.compile(plan.choices[0].grammar)

    def accepts(self, plan, text):
        """Whether the masks let a model write `text` and stop."""
        constraint = self.compile(plan)
        for token in self.encode(text):
            if constraint.finished or not allows(constraint.masks([])[0], token):
                return False
            constraint.advance(token)
        return constraint.finished or allows(constraint.masks([])[0], self.eos)

    def walk(self, plan, seed, most=2000, constraint=None):
        """The reply that a model with no knowledge at all would give. None if it is too long."""
        rng = random.Random(seed)
        tokens = []
        constraint = constraint or self.compile(plan)
        is_glm = plan.output_options.syntax.call_format is CALL_FORMATS["glm47"]
        closing_tag = self.encode("</arg_value>" if is_glm else "</｜DSML｜")
        while not constraint.finished:
            if len(tokens) >= most:
                return None
            [mask] = constraint.masks([])
            options = allowed(mask)
            closers = [token for token in self._closers if allows(mask, token)]
            if allows(mask, closing_tag[0]) and len(options) > 200 and rng.random() < 0.1:
                steps = closing_tag if len(constraint.masks(closing_tag)) > len(closing_tag) else []
            else:
                steps = [int(rng.choice(closers if closers and rng.random() < 0.3 else options))]
            for token in steps:
                constraint.advance(token)
            tokens += steps
        choice = OutputProcessor(plan.choices[0], plan.output_options, self.model.tokenizer)
        return Reply(choice.feed(Delta(tokens, finish_reason=FinishReason.STOP)))


def arguments_in(reply, place, **options):
    text = reply.joined("text") if place == "response_format" else reply.calls[0].text
    return json.loads(text, **options)
