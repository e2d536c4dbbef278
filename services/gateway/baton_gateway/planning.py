"""Turns a request into the sequences that workers generate. Blocking: it runs on a thread."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from baton_core.errors import RequestError
from baton_core.generation import Caller, GenerationRequest, Sampling, check_tokens
from baton_gateway import limits
from baton_gateway.constraints import constraining_field, loosened, text_grammar
from baton_gateway.errors import ContextOverflowError
from baton_gateway.model import Model
from baton_gateway.output.parser import Syntax
from baton_gateway.output.processor import OutputOptions
from baton_gateway.output.stops import StopStrings
from baton_gateway.output.thinking import ThinkingBudget
from baton_gateway.reasoning import THINK_TAGS
from baton_gateway.request import Conversation, OutputFormat, Prompt, Request
from baton_gateway.threads import stop_if_abandoned
from baton_gateway.truncation import truncate

# A text longer than this is counted a slice at a time, and given up on once it cannot fit.
_SLICE = 1 << 19
_ENDING_TOKENS = 8  # enough for a think tag and the white space after it
_REPLY_SHARE = 1 / 8  # of the context, which truncation frees for a reply that has no limit
_ANYONE = Caller()


@dataclass(frozen=True, slots=True)
class PromptPlan:
    """One prompt's choices. Only the first is asked for the prompt's log-probabilities."""

    choices: Sequence[GenerationRequest]
    output_options: OutputOptions
    grammar_field: str | None  # the request field to blame if a worker refuses the grammar
    fills_context: bool  # a reply that ends at its limit has met the context's, not the caller's

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].prompt


@dataclass(frozen=True, slots=True)
class RequestPlan:
    id: str
    prompts: Sequence[PromptPlan]
    n: int
    model_name: str = ""  # the served name that the reply bears

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    def prompt_of(self, index: int) -> PromptPlan:
        """Choices are numbered prompt by prompt."""
        return self.prompts[index // self.n]


@dataclass(frozen=True, slots=True)
class _Encoded:
    """A prompt's tokens, and what the prompt decides about its output."""

    tokens: list[int]
    output_options: OutputOptions
    grammar: str | None = None
    fallback_grammar: str | None = None
    grammar_field: str | None = None


def plan(
    request: Request, model: Model, context_length: int, caller: Caller = _ANYONE
) -> RequestPlan:
    """Raises RequestError for all that can be known to be wrong before a worker is asked."""
    count = len(request.prompts) * request.n
    if not 0 < count <= limits.SEQUENCES:
        raise RequestError(
            f"The number of prompts times n must be from 1 to {limits.SEQUENCES}, not {count}.",
            "prompt",
        )
    plan_id = secrets.token_hex(12)
    planner = _Planner(request, model, context_length, caller)
    prompts = [
        planner.plan_prompt(f"{plan_id}-{i}", prompt) for i, prompt in enumerate(request.prompts)
    ]
    prompts[0].choices[0].check(model.vocab_size, context_length)  # for the fields that all share
    return RequestPlan(plan_id, prompts, request.n)


class _Planner:
    """Does once what the prompts of a request share, since there may be a thousand of them."""

    def __init__(self, request: Request, model: Model, context_length: int, caller: Caller) -> None:
        self._caller = caller
        self._request = request
        self._model = model
        self._context_length = context_length
        defaults = request.sampling_defaults
        given = {**(model.sampling_defaults if defaults is None else defaults), **request.sampling}
        self._sampling = Sampling(**given)
        check_tokens("stop_token_ids", list(request.stop_tokens), model.vocab_size)
        own_stops = frozenset(request.stop_tokens)
        self._stops_with_eos = own_stops | model.eos_tokens
        self._stops = own_stops if request.ignore_eos else self._stops_with_eos
        self._built: dict[bool, tuple[str, str | None]] = {}
        self._output_options = OutputOptions(
            Syntax(),
            StopStrings(request.stop),
            _hidden_tokens(request, model, self._stops),
            prompt_only=request.max_tokens == 0,
            keeps_stop_string=request.keeps_stop_string,
        )

    def plan_prompt(self, prompt_id: str, prompt: Prompt) -> PromptPlan:
        stop_if_abandoned()
        request = self._request
        if isinstance(prompt, Conversation):
            encoded = self._encode_chat(self._shortened(prompt) if request.truncates else prompt)
        else:
            encoded = self._encode_text(prompt)
        room = self._room_after(encoded.tokens)
        fills_context = request.max_tokens is None or request.max_tokens > room
        sampling = self._sampling
        if "seed" not in request.sampling:  # callers repeat a prompt in order to sample it anew
            sampling = replace(sampling, seed=self._model.seeds.getrandbits(64))
        first = GenerationRequest(
            id=f"{prompt_id}-0",
            prompt=encoded.tokens,
            max_tokens=room if fills_context else request.max_tokens or 1,
            min_tokens=request.min_tokens,
            sampling=sampling,
            # A grammar ends with an end token, even under `ignore_eos`.
            stop_tokens=self._stops_with_eos if encoded.grammar else self._stops,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            grammar=encoded.grammar,
            fallback_grammar=encoded.fallback_grammar,
            switches=request.switches,
            caller=self._caller,
        )
        siblings = [
            replace(
                first, id=f"{prompt_id}-{i}", sampling=_reseed(sampling, i), prompt_logprobs=None
            )
            for i in range(1, request.n)
        ]
        return PromptPlan(
            [first, *siblings], encoded.output_options, encoded.grammar_field, fills_context
        )

    def _encode_chat(self, conversation: Conversation) -> _Encoded:
        model = self._model
        chat = model.render(conversation)
        tokens = self._tokenize(chat.prompt, is_chat=True)
        grammar = model.grammar(chat)
        output_options = replace(
            self._output_options,
            syntax=chat.syntax,
            thinking_budget=self._thinking_budget(chat.syntax),
            single_call=not (conversation.tool_choice.parallel or grammar),
            trims_first_space=model.tokenizer.pads_first_word and conversation.ending == "reply",
        )
        loose = loosened(chat.conversation) if grammar else None
        fallback = model.grammar(replace(chat, conversation=loose)) if loose else None
        return _Encoded(
            tokens, output_options, grammar, fallback, constraining_field(chat.conversation)
        )

    def _encode_text(self, prompt: str | list[int]) -> _Encoded:
        tokens = self._tokenize(prompt, is_chat=False) if isinstance(prompt, str) else prompt
        check_tokens("prompt", tokens, self._model.vocab_size)
        ending = self._model.tokenizer.decode(tokens[-_ENDING_TOKENS:])
        starts_thinking = self._model.opens_reasoning(ending)
        syntax = Syntax(reasoning=self._model.reasoning, starts_thinking=starts_thinking)
        options = replace(self._output_options, thinking_budget=self._thinking_budget(syntax))
        if (output_format := self._request.output_format) is None:
            return _Encoded(tokens, options)
        grammar, fallback = self._text_grammars(output_format, starts_thinking)
        return _Encoded(tokens, options, grammar, fallback, output_format.field)

    def _thinking_budget(self, syntax: Syntax) -> ThinkingBudget | None:
        tokens = self._request.thinking_budget
        if tokens is None or tokens < 0 or syntax.reasoning is None:
            return None
        closing = self._model.tokenizer.encode(syntax.reasoning.end)
        return ThinkingBudget(tokens, syntax, tuple(closing))

    def _text_grammars(
        self, output_format: OutputFormat, starts_thinking: bool
    ) -> tuple[str, str | None]:
        """The grammar, and the one to fall back on."""
        if starts_thinking not in self._built:
            tokens = self._model.tokenizer.grammar_tokens
            build = partial(
                text_grammar,
                control_tokens=tokens,
                reasoning=self._model.reasoning,
                starts_thinking=starts_thinking,
            )
            loose = loosened(Conversation([], output_format=output_format))
            fallback = build(loose.output_format) if loose and loose.output_format else None
            self._built[starts_thinking] = build(output_format), fallback
        return self._built[starts_thinking]

    def _tokenize(self, text: str, *, is_chat: bool) -> list[int]:
        adds = self._request.add_special_tokens
        if adds is None:
            adds = not is_chat  # a chat format writes its own
        return encode(text, self._model, self._context_length, add_special_tokens=adds)

    def _room_after(self, tokens: list[int]) -> int:
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        room = self._context_length - len(tokens)
        if room < self._least_room():
            raise ContextOverflowError(self._context_length, len(tokens), self._least_room())
        return room

    def _least_room(self) -> int:
        """What a prompt must leave of the context, or be refused."""
        request = self._request
        limit = 0 if request.clamps_max_tokens else request.max_tokens or 0
        return max(limit, request.min_tokens, 1)

    def _shortened(self, conversation: Conversation) -> Conversation:
        room = self._least_room()
        if self._leaves_room(room, conversation):
            return conversation
        if self._request.max_tokens is None or self._request.clamps_max_tokens:
            room = max(room, int(self._context_length * _REPLY_SHARE))
        return truncate(conversation, partial(self._leaves_room, room))

    def _leaves_room(self, room: int, conversation: Conversation) -> bool:
        stop_if_abandoned()
        try:
            tokens = self._tokenize(self._model.render(conversation).prompt, is_chat=True)
        except ContextOverflowError:
            return False
        return len(tokens) + room <= self._context_length


def encode(text: str, model: Model, most: int, *, add_special_tokens: bool) -> list[int]:
    """Tokenizing takes far more time and memory than a request's size suggests, so it is capped."""
    if len(text) > _SLICE:
        counted = 0
        for start in range(0, len(text), _SLICE):
            stop_if_abandoned()
            counted += len(model.tokenizer.encode(text[start : start + _SLICE]))
            if counted > most * 1.01:  # each cut may have split a token
                raise ContextOverflowError(most, counted, 1, exact=False)
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _hidden_tokens(request: Request, model: Model, stop_tokens: frozenset[int]) -> frozenset[int]:
    """Never a token that the parser or a stop string looks for, however the tokenizer flags it."""
    hidden = model.eos_tokens
    if request.skip_special_tokens:
        hidden |= model.tokenizer.special_ids
    reasoning = model.reasoning or THINK_TAGS
    call_tokens = model.call_format.control_tokens if model.call_format else ()
    sought = map(
        model.tokenizer.control_tokens.get,
        (reasoning.start, reasoning.end, *call_tokens, *request.stop),
    )
    hidden = hidden.difference(sought)
    return hidden if request.keeps_stop_string else hidden | stop_tokens


def _reseed(sampling: Sampling, index: int) -> Sampling:
    """A hash, so that the choices of one seed are not those of its neighbours."""
    digest = hashlib.blake2b(f"{sampling.seed}/{index}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest))
