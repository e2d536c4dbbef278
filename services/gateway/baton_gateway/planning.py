"""Turns a request into the sequences that workers generate. Blocking: it runs on a thread."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton_core.errors import RequestError
from baton_core.generation import GenerationRequest, Sampling
from baton_gateway import limits
from baton_gateway.errors import ContextOverflowError
from baton_gateway.grammars.constraints import constraining_field
from baton_gateway.model import Model
from baton_gateway.output.choice import Reading
from baton_gateway.output.parser import END_THINK, THINK, Syntax
from baton_gateway.output.scanner import Markers
from baton_gateway.request import Conversation, Prompt, Request

# A text longer than this is counted a slice at a time, and given up on once it cannot fit.
_SLICE = 1 << 19


@dataclass(frozen=True, slots=True)
class Task:
    """One prompt's choices."""

    choices: Sequence[GenerationRequest]
    reading: Reading
    grammar_field: str | None  # the request field to blame if a worker refuses the grammar
    fills_context: bool  # a reply that ends at its limit has met the context's, not the caller's

    @property
    def prompt(self) -> list[int]:
        return self.choices[0].prompt


@dataclass(frozen=True, slots=True)
class Plan:
    id: str
    tasks: Sequence[Task]
    n: int

    @property
    def size(self) -> int:
        return len(self.tasks) * self.n

    def task_of(self, index: int) -> Task:
        """Choices are numbered prompt by prompt."""
        return self.tasks[index // self.n]


def plan(request: Request, model: Model, context_length: int) -> Plan:
    """Raises RequestError for all that can be known to be wrong before a worker is asked."""
    count = len(request.prompts) * request.n
    if not 0 < count <= limits.SEQUENCES:
        raise RequestError(
            f"The number of prompts times n must be from 1 to {limits.SEQUENCES}, not {count}.",
            "prompt",
        )
    plan_id = secrets.token_hex(12)
    given = {"seed": secrets.randbits(64), **model.sampling_defaults, **request.sampling}
    sampling = Sampling(**given)
    stop = Markers(*filter(None, request.stop))
    tasks = [
        _task(f"{plan_id}-{number}", prompt, request, sampling, stop, model, context_length)
        for number, prompt in enumerate(request.prompts)
    ]
    return Plan(plan_id, tasks, request.n)


def _task(
    task_id: str,
    prompt: Prompt,
    request: Request,
    sampling: Sampling,
    stop: Markers,
    model: Model,
    context_length: int,
) -> Task:
    reading = Reading(
        Syntax(), stop, _hidden_tokens(request, model), prompt_only=request.max_tokens == 0
    )
    grammar = grammar_field = None
    if isinstance(prompt, Conversation):
        chat = model.render(prompt)
        tokens = encode(chat.prompt, model, context_length, add_special_tokens=False)
        grammar, grammar_field = model.grammar(chat), constraining_field(chat.conversation)
        reading = replace(
            reading,
            syntax=chat.syntax,
            single_call=not (prompt.tool_choice.parallel or grammar),
            trims_first_space=model.tokenizer.pads_first_word and prompt.ending == "reply",
        )
    elif isinstance(prompt, str):
        tokens = encode(prompt, model, context_length, add_special_tokens=True)
    else:
        tokens = prompt
    room = context_length - len(tokens)
    wanted = _tokens_wanted(request)
    if wanted > room:
        raise ContextOverflowError(context_length, len(tokens), wanted)
    fills_context = request.max_tokens is None or request.max_tokens > room
    first = GenerationRequest(
        id=f"{task_id}-0",
        prompt=tokens,
        max_tokens=room if fills_context else max(request.max_tokens or 0, 1),
        sampling=sampling,
        stop_tokens=_stop_tokens(request, model),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=grammar,
        switches=request.switches,
    )
    first.check(model.vocab_size, context_length)
    siblings = [
        replace(first, id=f"{task_id}-{index}", sampling=_reseed(sampling, index))
        for index in range(1, request.n)
    ]
    return Task([first, *siblings], reading, grammar_field, fills_context)


def _tokens_wanted(request: Request) -> int:
    """How much room the prompt must leave in the context."""
    return 1 if request.clamps_max_tokens else request.max_tokens or 1


def encode(text: str, model: Model, most: int, *, add_special_tokens: bool) -> list[int]:
    """Tokenizing takes far more time and memory than a request's size suggests, so it is capped."""
    if len(text) > _SLICE:
        counted = 0
        for start in range(0, len(text), _SLICE):
            if counted > most * 1.01:  # each cut may have split a token
                raise ContextOverflowError(most, counted, 1, exact=False)
            counted += len(model.tokenizer.encode(text[start : start + _SLICE]))
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _stop_tokens(request: Request, model: Model) -> frozenset[int]:
    return frozenset(request.stop_tokens).union(() if request.ignore_eos else model.eos_tokens)


def _hidden_tokens(request: Request, model: Model) -> frozenset[int]:
    """Never a token that the parser or a stop string looks for, however the tokenizer flags it."""
    hidden = model.eos_tokens
    if request.skip_special_tokens:
        hidden |= model.tokenizer.special_ids
    call_tokens = model.call_format.control_tokens if model.call_format else ()
    sought = map(
        model.tokenizer.control_tokens.get, (THINK, END_THINK, *call_tokens, *request.stop)
    )
    return hidden.difference(sought) | _stop_tokens(request, model)


def _reseed(sampling: Sampling, index: int) -> Sampling:
    """A hash, so that the choices of one seed are not those of its neighbours."""
    digest = hashlib.blake2b(f"{sampling.seed}/{index}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest))
