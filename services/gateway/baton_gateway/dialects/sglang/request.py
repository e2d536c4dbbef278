"""The body of SGLang's `/generate`."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, Field

from baton_core.errors import RequestError
from baton_gateway import limits
from baton_gateway.dialects.base import Generating, Json, Stream
from baton_gateway.dialects.completions import TokenIds
from baton_gateway.dialects.openai import Alternatives
from baton_gateway.dialects.sglang.sampling import SamplingParams
from baton_gateway.dialects.sglang.writer import GenerateWriter, ReplyOptions
from baton_gateway.gateway import Gateway
from baton_gateway.planning import PromptPlan, RequestPlan
from baton_gateway.request import Prompt, Request
from baton_gateway.request_context import RequestContext

T = TypeVar("T")

_Batch = Annotated[list[T], Field(max_length=limits.SEQUENCES, fail_fast=True)]
_Position = Annotated[int, Field(ge=-1)]

_OTHER_INPUTS = (
    *("audio_data", "image_data", "input_embeds", "positional_embed_overrides", "video_data"),
    *("custom_logit_processor", "lora_id", "lora_path", "session_params"),
    *("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool"),
    *("sampling_logprobs_mode", "token_ids_logprob", "token_ids_logprob_rows"),
)
_OTHER_OUTPUTS = (
    *("return_bytes", "return_entropy", "return_hidden_states", "return_indexer_topk"),
    *("return_routed_experts", "return_sampling_mask", "return_flat_raw_sampling_mask"),
    *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs", "watermark"),
)


class GenerateRequest(Generating):
    """Continue one or more prompts, in SGLang's native API."""

    unsupported = {
        **dict.fromkeys(_OTHER_INPUTS, ("", [])),
        **dict.fromkeys(_OTHER_OUTPUTS, (False,)),
        "bidir_prefix_len": (-1,),
    }
    field_names = {
        "logprobs": "top_logprobs_num",
        "max_tokens": "sampling_params.max_new_tokens",
        "min_tokens": "sampling_params.min_new_tokens",
        **{name: f"sampling_params.{name}" for name in SamplingParams.model_fields},
        **{name: f"sampling_params.{name}" for name in SamplingParams.unsupported},
    }

    text: str | _Batch[str] | None = None
    input_ids: TokenIds | _Batch[TokenIds] | None = None
    sampling_params: SamplingParams | _Batch[SamplingParams] = SamplingParams()
    stream: bool = False
    return_logprob: bool | _Batch[bool] = False
    logprob_start_len: _Position | _Batch[_Position] = -1
    top_logprobs_num: Alternatives | _Batch[Alternatives] = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    require_reasoning: bool = False
    no_logs: bool = False
    prompt_cache_key: str | None = Field(
        None, validation_alias=AliasChoices("session_id", "prompt_cache_key")
    )

    @property
    def is_batch(self) -> bool:
        if self.input_ids:
            return isinstance(self.input_ids[0], list)
        return isinstance(self.text, list)

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.text if self.input_ids is None else self.input_ids
        return given if self.is_batch else [given]

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | list[Json] | Stream:
        if self.no_logs:
            context.body = None
        self._check()
        reply_options = self._reply_options()
        plan = await self._plan(gateway, context, reply_options)
        is_list = self.is_batch or plan.n > 1
        writer = GenerateWriter(gateway, plan, reply_options, context.started, is_list=is_list)
        answer = await writer.respond(context, stream=self.stream)
        if isinstance(answer, Stream):
            return answer
        outputs: list[Json] = answer["outputs"]
        return outputs if is_list else outputs[0]

    def budgets(self) -> list[int | None]:
        params: list[SamplingParams] = self._for_each_prompt("sampling_params")
        budgets = {each.custom_params.thinking_budget for each in params}
        if len(budgets) > 1:
            message = "thinking_budget must be the same for all the prompts of a batch."
            raise RequestError(message, "sampling_params.custom_params")
        return [*super().budgets(), *budgets]

    def _check(self) -> None:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Give either text or input_ids.", "text")
        if not self.prompts:
            raise RequestError("The batch is empty.", "text")
        params: list[SamplingParams] = self._for_each_prompt("sampling_params")
        if len({each.n for each in params}) > 1:
            raise RequestError("n must be the same for all the prompts of a batch.", "n")
        if (count := len(params) * params[0].n) > limits.SEQUENCES:
            raise RequestError(
                f"The number of prompts times n may be {limits.SEQUENCES} at most, not {count}.",
                "n",
            )
        if self.require_reasoning and any(each.output_format for each in params):
            raise RequestError(
                "require_reasoning is not supported with an output format. Leave it out: the "
                "format starts after the reasoning if the prompt ends in the model's think tag.",
                "require_reasoning",
                "unsupported_parameter",
            )

    def _for_each_prompt(self, name: str) -> list[Any]:
        """A field holds one value for all the prompts, or a list with one for each."""
        value = getattr(self, name)
        count = len(self.prompts)
        if not isinstance(value, list):
            return [value] * count
        if len(value) != count:
            raise RequestError(f"{name} has {len(value)} entries for {count} prompt(s).", name)
        return value

    def _reply_options(self) -> list[ReplyOptions]:
        names = ("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num")
        rows = zip(*map(self._for_each_prompt, names), strict=True)
        return [
            ReplyOptions(
                alternatives=alternatives if has_logprobs else None,
                prompt_start=start if has_logprobs and start >= 0 else None,
                has_token_text=self.return_text_in_logprobs,
                has_prompt_tokens=self.return_prompt_token_ids,
                stream_interval=params.stream_interval,
            )
            for params, has_logprobs, start, alternatives in rows
        ]

    async def _plan(
        self, gateway: Gateway, context: RequestContext, reply_options: list[ReplyOptions]
    ) -> RequestPlan:
        """The workers score the most that any prompt asks for, and the writer drops the rest."""
        scored = [each for each in reply_options if each.alternatives is not None]
        logprobs = _most_alternatives(scored)
        prompt_logprobs = _most_alternatives([e for e in scored if e.prompt_start is not None])
        prompt_plans: list[PromptPlan] = []
        for params, prompts in self._groups():
            request = params.request_for(prompts)
            request = replace(request, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
            plan = await self._plan_group(gateway, context, request)
            prompt_plans += await context.offload(params.adapt, plan, gateway.model.eos_tokens)
        return replace(plan, prompts=prompt_plans)

    async def _plan_group(
        self, gateway: Gateway, context: RequestContext, request: Request
    ) -> RequestPlan:
        try:
            return await self.plan(request, gateway, context)
        except RequestError as error:
            if error.field == "prompt":
                error.field = "text" if self.input_ids is None else "input_ids"
            raise

    def _groups(self) -> list[tuple[SamplingParams, list[Prompt]]]:
        """Prompts that share their parameters are planned together, with one grammar."""
        if isinstance(self.sampling_params, SamplingParams):
            return [(self.sampling_params, self.prompts)]
        pairs = zip(self.sampling_params, self.prompts, strict=True)
        return [(params, [prompt]) for params, prompt in pairs]


def _most_alternatives(reply_options: list[ReplyOptions]) -> int | None:
    return max((each.alternatives or 0 for each in reply_options), default=None)
