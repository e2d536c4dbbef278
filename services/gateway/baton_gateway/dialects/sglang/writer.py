"""The replies of `/generate`. Every frame of a stream holds all of its output so far."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton_core.errors import RequestError
from baton_core.generation import TokenLogprobs
from baton_gateway import limits
from baton_gateway.dialects.base import Body, Frames, Json
from baton_gateway.dialects.logprobs import Encoded, encoded
from baton_gateway.dialects.openai import scores_per_token
from baton_gateway.dialects.writers import Writer
from baton_gateway.errors import Failure
from baton_gateway.events import Event, Finish, Reply
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan

WEIGHT_VERSION = "default"  # SGLang's name for the weights that a server started with

# Larger frames are sent less often. With one for each token, a stream's cost would be quadratic.
_FRAME_VALUES_PER_TOKEN = 4096

_Entry = tuple[float | None, int, str | None]  # a log-probability, its token, and the token's text


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    """What the caller wants in the outputs of one prompt."""

    alternatives: int | None  # None for no log-probabilities at all
    prompt_start: int | None  # where the prompt's log-probabilities start, if it gets any
    has_token_text: bool
    has_prompt_tokens: bool
    stream_interval: int


@dataclass(slots=True)
class _Scores:
    """The log-probabilities of some tokens, and of the alternatives to each."""

    own: Encoded = field(default_factory=list)
    top: Encoded = field(default_factory=list)
    values: int = 0

    def extend(self, later: "_Scores") -> None:
        self.own += later.own
        self.top += later.top
        self.values += later.values


@dataclass(slots=True)
class _Output:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: _Scores = field(default_factory=_Scores)
    finish: Finish | None = None
    seconds: float = 0  # from the request's arrival to the finish
    streamed_tokens: int = 0


class GenerateWriter(Writer):
    terminator = b"data: [DONE]\n\n"

    def __init__(
        self,
        gateway: Gateway,
        plan: RequestPlan,
        reply_options: Sequence[ReplyOptions],
        started: float,
        *,
        is_list: bool,
    ) -> None:
        super().__init__(gateway, plan)
        _check_prompt_values(plan, reply_options)
        self._options = reply_options
        self._started = started
        self._is_list = is_list
        self._outputs = [_Output() for _ in range(plan.size)]
        self._prompt_scores: dict[int, _Scores] = {}  # by prompt, which its outputs share
        self._held_logprobs = 0

    def collect(self, index: int, events: list[Event]) -> None:
        number = index // self.plan.n
        new = Reply(events)
        if number not in self._prompt_scores:
            self._prompt_scores[number] = self._score_prompt(number, new.prompt_logprobs)
        output = self._outputs[index]
        output.text += new.joined("text")
        output.tokens += new.tokens
        if self._options[number].alternatives is not None:
            self._hold(new.logprobs)
            output.scores.extend(self._score(new.tokens, new.logprobs, self._options[number]))
        if new.finish:
            output.finish = new.finish
            output.seconds = time.monotonic() - self._started

    def whole(self) -> Json:
        return {"outputs": [self._describe(index) for index in range(self.plan.size)]}

    def update(self, index: int, events: list[Event]) -> Frames:
        self.collect(index, events)
        output = self._outputs[index]
        if not (output.finish or self._is_frame_due(index)):
            return ()
        output.streamed_tokens = len(output.tokens)
        frame = self._describe(index)
        return [frame | {"index": index} if self._is_list else frame]

    def closing(self) -> Frames:
        return ()

    def failure(self, failure: Failure) -> Frames:
        return [Body.error_body(failure)]

    def _is_frame_due(self, index: int) -> bool:
        number = index // self.plan.n
        options = self._options[number]
        output = self._outputs[index]
        if not output.streamed_tokens:
            return bool(output.tokens)
        values = len(output.tokens) + output.scores.values + self._prompt_scores[number].values
        if options.has_prompt_tokens:
            values += len(self.plan.prompts[number].tokens)
        interval = max(options.stream_interval, values / _FRAME_VALUES_PER_TOKEN)
        return len(output.tokens) - output.streamed_tokens >= interval

    def _hold(self, scores: Sequence[TokenLogprobs]) -> None:
        """Unlike the other APIs' streams, this one keeps what it has sent."""
        self._held_logprobs += sum(1 + len(score.top_tokens) for score in scores)
        if self._held_logprobs > limits.HELD_LOGPROBS:
            raise RequestError(
                f"The reply is above the limit of {limits.HELD_LOGPROBS} log-probabilities.",
                "top_logprobs_num",
            )

    def _score_prompt(self, number: int, scores: Sequence[TokenLogprobs]) -> _Scores:
        """As in SGLang, the first token of the span has no score, wherever the span starts."""
        options = self._options[number]
        if (start := options.prompt_start) is None:
            return _Scores()
        tokens = self.plan.prompts[number].tokens[start:]
        return self._score(tokens, [None, *scores[start:]] if tokens else [], options)

    def _score(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprobs | None], options: ReplyOptions
    ) -> _Scores:
        decode = self.gateway.model.tokenizer.decode
        count = options.alternatives

        def entry(token: int, logprob: float | None) -> _Entry:
            return logprob, token, decode([token]) if options.has_token_text else None

        def top(score: TokenLogprobs) -> list[_Entry]:
            return list(map(entry, score.top_tokens[:count], score.top_logprobs))

        logprobs = (score.logprob if score else None for score in scores)
        return _Scores(
            own=encoded(map(entry, tokens, logprobs)),
            top=encoded(score and top(score) for score in scores) if count else [],
            values=len(tokens) * scores_per_token(count),
        )

    def _describe(self, index: int) -> Json:
        number = index // self.plan.n
        options = self._options[number]
        output = self._outputs[index]
        prompt = self.plan.prompts[number].tokens
        meta_info: Json = {
            "id": f"{self.response_id}_{index}" if self._is_list else self.response_id,
            "finish_reason": None,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(output.tokens),
            # Of several outputs, each one's count is known only at its finish.
            "cached_tokens": 0 if self._is_list else self.opening_usage.cached_tokens,
            "weight_version": WEIGHT_VERSION,
        }
        if output.finish:
            meta_info["finish_reason"] = _finish_reason(output.finish, output.tokens)
            meta_info["cached_tokens"] = output.finish.usage.cached_tokens
            meta_info["e2e_latency"] = output.seconds
            meta_info |= _speculation_figures(output.finish.stats)
        for side, scores in (("input", self._prompt_scores[number]), ("output", output.scores)):
            if options.alternatives is not None:
                meta_info[f"{side}_token_logprobs"] = scores.own
            if options.alternatives:
                meta_info[f"{side}_top_logprobs"] = scores.top
        described = {"text": output.text, "output_ids": output.tokens, "meta_info": meta_info}
        return described | {"prompt_token_ids": prompt} if options.has_prompt_tokens else described


def _check_prompt_values(plan: RequestPlan, reply_options: Sequence[ReplyOptions]) -> None:
    """A worker scores a whole prompt, wherever the caller's span starts."""
    values = 0
    for prompt_plan, options in zip(plan.prompts, reply_options, strict=True):
        length = len(prompt_plan.tokens)
        if options.prompt_start is not None and options.prompt_start > length:
            raise RequestError(
                f"logprob_start_len is {options.prompt_start}, but the prompt has {length} tokens.",
                "logprob_start_len",
            )
        scores = scores_per_token(prompt_plan.choices[0].prompt_logprobs)
        values += plan.n * length * (scores + options.has_prompt_tokens)
    if values > limits.ECHOED_VALUES:
        raise RequestError(
            f"The outputs would hold {values} prompt tokens and their log-probabilities, which is "
            f"above the limit of {limits.ECHOED_VALUES}.",
            "logprob_start_len",
        )


def _finish_reason(finish: Finish, tokens: list[int]) -> Json:
    if finish.cause == "length":
        return {"type": "length", "length": len(tokens)}
    return {"type": "stop", "matched": finish.stop_string or tokens[-1]}


def _speculation_figures(stats: Mapping[str, str | int]) -> Json:
    """The counts of tokens have two names each, since SGLang 1.0 renamed them."""
    if not (steps := int(stats.get("verify_steps", 0))):
        return {}
    drafted = int(stats["draft_tokens"])
    accepted = int(stats["accepted_tokens"])
    return {
        "spec_verify_ct": steps,
        "spec_accept_length": 1 + accepted / steps,
        "spec_accept_rate": accepted / drafted,
        "spec_accept_token_num": accepted,
        "spec_num_correct_drafts": accepted,
        "spec_draft_token_num": drafted,
        "spec_num_proposed_drafts": drafted,
    }
