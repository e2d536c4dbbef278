"""What OpenAI's chat and text completions have in common."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from baton_core.errors import RequestError
from baton_core.generation import MAX_LOGPROBS, Switches, TokenLogprobs
from baton_gateway import limits
from baton_gateway.dialects.base import (
    Body,
    Fields,
    Frames,
    Generating,
    Json,
    StopString,
    StopStrings,
)
from baton_gateway.dialects.formats import FormatFields
from baton_gateway.dialects.logprobs import Encoded, LogprobWriter
from baton_gateway.dialects.writers import Writer
from baton_gateway.errors import Failure
from baton_gateway.events import Event, Finish, PromptLogprobs, Reply, Usage
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request import Prompt, Request

_SAMPLING_FIELDS = {
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
# Larger integers can share one hash, and a dictionary of them takes quadratic time.
_BiasedToken = Annotated[int, Field(gt=-(2**60), lt=2**60)]


class StreamOptions(Fields):
    include_usage: bool = False


class BatonOptions(Fields):
    prefix_cache: bool = True
    handoff: bool | None = None
    speculation: bool = True
    evict_to: Literal["host", "disk"] | None = None


class GenerationBody(FormatFields, Generating):
    unsupported = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "lora_path": (),
        "stop_regex": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: StopString | StopStrings = []
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for it
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[_BiasedToken, float], Field(fail_fast=True)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    baton: BatonOptions | None = None

    def request_for(self, prompts: list[Prompt], **options: Any) -> Request:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        sampling = {name: value for name, value in given.items() if value is not None}
        if self.seed is not None:
            sampling["seed"] = self.seed % 2**64
        if self.top_k == -1:  # SGLang's and vLLM's way to say "every token"
            sampling["top_k"] = 0
        return Request(
            prompts,
            n=self.n,
            min_tokens=self.min_tokens,
            add_special_tokens=self.add_special_tokens,
            sampling=sampling,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            keeps_stop_string=self.include_stop_str_in_output or self.no_stop_trim,
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            switches=Switches(**self.baton.model_dump()) if self.baton else Switches(),
            **options,
        )


def scores_per_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives


class ChoicesWriter(Writer):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, gateway: Gateway, plan: RequestPlan, body: GenerationBody) -> None:
        super().__init__(gateway, plan)
        self._include_usage = body.stream_options.include_usage
        self._prompt_alternatives = body.prompt_logprobs
        self.logprobs = LogprobWriter(
            gateway.model.tokenizer, labels_are_ids=body.return_tokens_as_token_ids
        )
        self.prompt_logprobs: dict[int, Encoded] = {}  # by prompt, if they were asked for
        self._begun: set[int] = set()  # prompts
        self._wants_stats = body.baton is not None
        self._head = {
            "id": self.response_id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": plan.model_name,
        }

    @property
    def response_id(self) -> str:
        return f"{self.id_prefix}-{self.request_id}"

    def check_echo(self, values_per_token: int) -> None:
        """Refuse a reply that would be too large for what it returns of each prompt token."""
        values = values_per_token * sum(
            len(prompt_plan.tokens) for prompt_plan in self.plan.prompts
        )
        if values > limits.ECHOED_VALUES:
            raise RequestError(
                f"The reply would hold {values} prompt tokens and their log-probabilities, over "
                f"all its choices, which is above the limit of {limits.ECHOED_VALUES}.",
                "n" if self.plan.n > 1 else "prompt",
            )

    def begin_prompt(self, number: int, scores: list[TokenLogprobs | None]) -> None:
        """Write once what all the choices of a prompt say of it."""
        if (alternatives := self._prompt_alternatives) is not None:
            prompt = self.plan.prompts[number].tokens
            self.prompt_logprobs[number] = self.logprobs.for_prompt(prompt, scores, alternatives)

    @abstractmethod
    def whole_choice(self, index: int, reply: Reply) -> Json: ...

    @abstractmethod
    def chunk_choice(self, index: int, events: list[Event]) -> Json | None:
        """None if the events hold nothing for the client."""

    def whole(self) -> Json:
        choices = [
            self.whole_choice(index, reply) | self._finish_details(reply.finish)
            for index, reply in enumerate(self.replies)
        ]
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def collect(self, index: int, events: list[Event]) -> None:
        super().collect(index, self._after_prompt(index, events))

    def update(self, index: int, events: list[Event]) -> Frames:
        choice = self.chunk_choice(index, self._after_prompt(index, events))
        if choice and events and isinstance(finish := events[-1], Finish):
            self.replies[index].add(finish)  # of a streamed reply, only the usage is wanted later
            choice |= self._finish_details(finish)
        return [self.chunk(choice)] if choice else ()

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice]}

    def closing(self) -> Frames:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._include_usage else ()

    def failure(self, failure: Failure) -> Frames:
        return [Body.error_body(failure)]

    def _after_prompt(self, index: int, events: list[Event]) -> list[Event]:
        number = index // self.plan.n
        if number in self._begun:
            return events
        self._begun.add(number)
        self.begin_prompt(number, [None, *Reply(events).prompt_logprobs])
        return [event for event in events if not isinstance(event, PromptLogprobs)]

    def _finish_details(self, finish: Finish | None) -> Json:
        """Why and how a choice ended. `matched_stop` is SGLang's name."""
        if finish is None:
            return {}
        stop = {"matched_stop": finish.stop_string} if finish.stop_string else {}
        return stop | ({"baton": finish.stats} if self._wants_stats else {})

    def _usage(self) -> Json:
        usage = Usage()
        for index, reply in enumerate(self.replies):
            usage = usage.plus(reply.usage, same_prompt=index % self.plan.n > 0)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
