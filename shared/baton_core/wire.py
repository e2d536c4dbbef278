"""Converts the types in `generation` to and from their `baton.v1` messages."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from baton_core.generation import (
    Caller,
    Delta,
    FinishReason,
    GenerationRequest,
    RequestStats,
    Sampling,
    Switches,
    TokenLogprobs,
)
from baton_proto.v1 import decode_pb2, generation_pb2

ACCEPTED = "baton-accepted"  # the initial metadata of a request that a decode worker has taken

FINISH_REASON_TO_WIRE = {
    None: generation_pb2.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: generation_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: generation_pb2.FINISH_REASON_LENGTH,
}
_FINISH_REASON_FROM_WIRE = {number: reason for reason, number in FINISH_REASON_TO_WIRE.items()}


def given_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def sampling_to_wire(sampling: Sampling) -> generation_pb2.Sampling:
    """Not by `asdict`, which would copy `logit_bias` an entry at a time."""
    given = {field.name: getattr(sampling, field.name) for field in fields(sampling)}
    return generation_pb2.Sampling(**given)


def sampling_from_wire(message: generation_pb2.Sampling) -> Sampling:
    given = given_fields(message)
    given["logit_bias"] = dict(message.logit_bias)
    return Sampling(**given)


def caller_to_wire(caller: Caller) -> generation_pb2.Caller:
    return generation_pb2.Caller(**asdict(caller))


def caller_from_wire(message: generation_pb2.Caller) -> Caller:
    return Caller(**given_fields(message))


def request_to_wire(
    request: GenerationRequest, prefill: decode_pb2.PrefillPeer | None = None
) -> decode_pb2.DecodeRequest:
    return decode_pb2.DecodeRequest(
        id=request.id,
        prompt=request.prompt,
        sampling=sampling_to_wire(request.sampling),
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens,
        stop_tokens=request.stop_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=request.grammar,
        fallback_grammar=request.fallback_grammar,
        prefill=prefill,
        output=request.output,
        switches=decode_pb2.Switches(**asdict(request.switches)),
        caller=caller_to_wire(request.caller),
    )


def token_ids_in(message: decode_pb2.DecodeRequest) -> int:
    lists = message.prompt, message.output, message.stop_tokens, message.sampling.logit_bias
    return sum(map(len, lists))


def request_from_wire(message: decode_pb2.DecodeRequest) -> GenerationRequest:
    return GenerationRequest(
        id=message.id,
        prompt=list(message.prompt),
        sampling=sampling_from_wire(message.sampling),
        max_tokens=message.max_tokens,
        min_tokens=message.min_tokens,
        stop_tokens=frozenset(message.stop_tokens),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
        grammar=message.grammar if message.HasField("grammar") else None,
        fallback_grammar=message.fallback_grammar if message.HasField("fallback_grammar") else None,
        output=tuple(message.output),
        switches=Switches(**given_fields(message.switches)),
        caller=caller_from_wire(message.caller),
    )


def logprobs_to_wire(entries: Iterable[TokenLogprobs]) -> list[generation_pb2.TokenLogprobs]:
    return [
        generation_pb2.TokenLogprobs(
            logprob=entry.logprob,
            top_tokens=entry.top_tokens,
            top_logprobs=entry.top_logprobs,
            rank=entry.rank,
        )
        for entry in entries
    ]


def logprobs_from_wire(entries: Iterable[generation_pb2.TokenLogprobs]) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(entry.logprob, list(entry.top_tokens), list(entry.top_logprobs), entry.rank)
        for entry in entries
    ]


def delta_to_wire(delta: Delta) -> decode_pb2.DecodeResponse:
    return decode_pb2.DecodeResponse(
        tokens=delta.tokens,
        logprobs=logprobs_to_wire(delta.logprobs),
        prompt_logprobs=logprobs_to_wire(delta.prompt_logprobs),
        cached_tokens=delta.cached_tokens,
        finish_reason=FINISH_REASON_TO_WIRE[delta.finish_reason],
        account=decode_pb2.Account(**asdict(delta.stats)) if delta.stats else None,
    )


def delta_from_wire(message: decode_pb2.DecodeResponse) -> Delta:
    return Delta(
        tokens=list(message.tokens),
        logprobs=logprobs_from_wire(message.logprobs),
        prompt_logprobs=logprobs_from_wire(message.prompt_logprobs),
        cached_tokens=message.cached_tokens,
        finish_reason=_FINISH_REASON_FROM_WIRE[message.finish_reason],
        stats=RequestStats(**given_fields(message.account)) if message.finish_reason else None,
    )
