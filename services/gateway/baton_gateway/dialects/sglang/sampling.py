"""SGLang's `sampling_params`, with SGLang's defaults in place of the checkpoint's."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from baton_core.errors import RequestError
from baton_gateway import limits
from baton_gateway.dialects.base import CustomParams, Fields, Json, StopString, StopStrings
from baton_gateway.dialects.formats import SchemaOrText
from baton_gateway.planning import PromptPlan, RequestPlan
from baton_gateway.request import OutputFormat, Prompt, Request

_GREEDY_BELOW = 1e-6  # a temperature
_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_FORMATS: dict[str, Literal["json", "regex", "ebnf"]] = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "ebnf",
}

# Larger integers can share one hash, and a dictionary of them takes quadratic time.
_BiasedToken = Annotated[int, Field(gt=-(2**60), lt=2**60)]


class SamplingParams(Fields):
    unsupported = {
        "beam_width": (1,),
        "ebnf_full_assistant": (False,),
        "stop_regex": ([],),
        "structural_tag": (),
        "watermark": (False,),
    }

    max_new_tokens: Annotated[int, Field(ge=0)] | None = 128
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: StopString | StopStrings = []
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = []
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # a tokenizer.json decodes alike either way
    temperature: Annotated[float, Field(ge=0)] = 1
    top_k: Annotated[int, Field(ge=-1)] = -1
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Annotated[dict[_BiasedToken, float], Field(fail_fast=True)] = {}
    sampling_seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    json_schema: SchemaOrText | None = None
    regex: str | None = None
    ebnf: str | None = None
    stream_interval: Annotated[int, Field(ge=1)] = 1
    custom_params: CustomParams = CustomParams()

    @model_validator(mode="wrap")
    @classmethod
    def _read_as_sglang_does(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """An unknown name is an error, an empty string is absent, and a null limit is no limit."""
        if not isinstance(given, dict):
            return validate(given)
        known = cls.model_fields.keys() | cls.unsupported.keys()
        if unknown := given.keys() - known:
            field = f"sampling_params.{min(unknown)}"
            raise RequestError(f"{field} is not a sampling parameter of SGLang.", field)
        params = validate({name: value for name, value in given.items() if value != ""})
        if given.get("max_new_tokens", 0) is None:
            params.max_new_tokens = None
        return params

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if sum(getattr(self, name) is not None for name in _FORMATS) > 1:
            raise ValueError("Give only one of json_schema, regex and ebnf")
        return self

    @property
    def output_format(self) -> OutputFormat | None:
        for name, kind in _FORMATS.items():
            if (value := getattr(self, name)) is not None:
                return OutputFormat(kind, value, f"sampling_params.{name}")
        return None

    def request_for(self, prompts: Sequence[Prompt]) -> Request:
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise RequestError(
                f"min_new_tokens is above max_new_tokens, which is {self.max_new_tokens}.",
                "sampling_params.min_new_tokens",
            )
        return Request(
            prompts,
            n=self.n,
            max_tokens=self.max_new_tokens,
            sets_max_tokens="max_new_tokens" in self.model_fields_set,
            clamps_max_tokens="max_new_tokens" not in self.model_fields_set,
            min_tokens=self.min_new_tokens,
            output_format=self.output_format,
            sampling=self._sampling(),
            sampling_defaults={},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            keeps_stop_string=self.no_stop_trim,
            stop_tokens=[] if self.ignore_eos else self.stop_token_ids,  # SGLang ignores both
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
        )

    def adapt(self, plan: RequestPlan, eos_tokens: frozenset[int]) -> list[PromptPlan]:
        """Apply what SGLang does differently from the other APIs, and a `Request` cannot say."""
        first = plan.prompts[0]  # text and token ids all have the same hidden tokens
        hidden = first.output_options.hidden_tokens
        if not self.skip_special_tokens:
            trimmed = frozenset() if self.no_stop_trim else first.choices[0].stop_tokens
            hidden -= eos_tokens - trimmed
        return [
            replace(each, output_options=replace(each.output_options, hidden_tokens=hidden))
            for each in plan.prompts
        ]

    def _sampling(self) -> Json:
        """Those that were given. SGLang's defaults leave the distribution as it is."""
        values = {name: getattr(self, name) for name in _SAMPLING & self.model_fields_set}
        if self.temperature < _GREEDY_BELOW:
            values["temperature"] = 0
        if "top_k" in values:
            values["top_k"] = max(self.top_k, 0)
        if self.sampling_seed is not None:
            values["seed"] = self.sampling_seed % 2**64
        return values
