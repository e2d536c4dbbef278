"""The `baton.v1.Gateway` service."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from http import HTTPStatus
from typing import cast

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.text_format import MessageToString

from baton_core import wire
from baton_core.errors import RequestError
from baton_core.generation import MAX_PRIORITY, FinishReason
from baton_core.rpc import Context, authorizations, metadata_of
from baton_gateway import limits
from baton_gateway.dialects.writers import run_writer
from baton_gateway.errors import CLIENT_LEFT
from baton_gateway.events import Event, Reply
from baton_gateway.fanout import Update
from baton_gateway.gateway import Gateway
from baton_gateway.request import Conversation, Message, Prompt, Request, Role
from baton_gateway.request_context import RequestContext
from baton_gateway.tenant import ANONYMOUS
from baton_proto.v1 import gateway_pb2
from baton_proto.v1.gateway_pb2 import GenerateRequest, GenerateResponse

SERVICE_NAME = gateway_pb2.DESCRIPTOR.services_by_name["Gateway"].full_name

_CODES: dict[int, grpc.StatusCode] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    CLIENT_LEFT: grpc.StatusCode.ABORTED,
    HTTPStatus.GATEWAY_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class GatewayServicer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def add_to(self, server: grpc.aio.Server) -> None:
        """With no deserializer, which gRPC would run on the event loop."""
        generate: grpc.RpcMethodHandler[bytes, GenerateResponse]
        generate = grpc.unary_stream_rpc_method_handler(
            self._generate, response_serializer=GenerateResponse.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler(SERVICE_NAME, {"Generate": generate})
        server.add_generic_rpc_handlers([handler])

    async def _generate(self, content: bytes, rpc: Context) -> AsyncIterator[GenerateResponse]:
        gateway = self._gateway
        headers = metadata_of(rpc)
        # The guard has passed one of these values. If that is no key, it is the mesh's secret.
        tenant = gateway.keys.identify(authorizations(rpc.invocation_metadata())) or ANONYMOUS
        with gateway.open_request(f"{SERVICE_NAME}/Generate", headers, tenant) as context:
            context.size = len(content)
            try:
                with gateway.uploads.open(tenant.id) as upload:
                    gateway.uploads.count_whole(len(content), upload)
                    request, name = await context.offload(self._read, content, context)
                await gateway.admit(context)
                async with context.interruptible():
                    plan = await gateway.plan(request, context, name)
                async with aclosing(gateway.run(plan, context)) as updates:
                    while update := await _next_update(updates, context):
                        yield await run_writer(_response, update[1], context)
                context.status = HTTPStatus.OK
                rpc.set_trailing_metadata(tuple(context.reply_headers.items()))
            except Exception as error:
                failure = context.fail(error)
                # Not `abort`: gRPC keeps its exception, and so the request, until the next call.
                rpc.set_code(_CODES.get(failure.status, grpc.StatusCode.INTERNAL))
                rpc.set_details(failure.message)
                rpc.set_trailing_metadata(tuple((context.reply_headers | failure.headers).items()))

    def _read(self, content: bytes, context: RequestContext) -> tuple[Request, str]:
        """The request, and the served name that it asks for."""
        try:
            message = GenerateRequest.FromString(content)
        except DecodeError as error:
            raise RequestError(f"The request is no GenerateRequest: {error}.") from None
        context.session = message.session_id
        priority = self._gateway.settings.priority_sign * max(message.priority, -MAX_PRIORITY)
        salts = message.cache_salt, ""
        in_session = bool(message.session_id)
        caller = context.tenant.caller(context.request_id, priority, salts, in_session=in_session)
        context.identify(caller)
        if self._gateway.settings.log_requests:
            context.body = MessageToString(message).encode()
        return _request(message, self._gateway.model.vocab_size), message.model


async def _next_update(updates: AsyncIterator[Update], context: RequestContext) -> Update | None:
    """The call cannot be interrupted while gRPC writes to it."""
    async with context.interruptible():
        return await anext(updates, None)


def _request(message: GenerateRequest, vocab_size: int) -> Request:
    _check_count("tokens", len(message.tokens.ids), limits.VALUES)
    _check_count("logit_bias", len(message.sampling.logit_bias), vocab_size)
    _check_count("messages", len(message.chat.messages), limits.MESSAGES)
    if len(message.stop) > limits.STOP_STRINGS or any(
        len(stop) > limits.STOP_LENGTH for stop in message.stop
    ):
        raise RequestError(
            f"stop takes at most {limits.STOP_STRINGS} strings of {limits.STOP_LENGTH} characters."
        )
    if message.max_tokens < 0:
        raise RequestError("max_tokens must not be negative.")
    sampling = wire.given_fields(message.sampling)
    prompt = _prompt(message)
    has_budget = message.HasField("thinking_token_budget")
    return Request(
        [prompt],
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        min_tokens=message.min_tokens,
        sampling={**sampling, "logit_bias": dict(message.sampling.logit_bias)},
        thinking_budget=message.thinking_token_budget if has_budget else None,
        stop=list(message.stop),
        ignore_eos=message.ignore_eos,
        skip_special_tokens=not isinstance(prompt, Conversation),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
    )


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} entries, above the limit of {limit}.")


def _prompt(message: GenerateRequest) -> Prompt:
    if message.HasField("tokens"):
        return list(message.tokens.ids)
    if not message.HasField("chat"):
        return message.text
    chat = message.chat
    for each in chat.messages:
        if each.role not in ("system", "user", "assistant"):
            raise RequestError(f"A role is system, user or assistant, not {each.role!r}.")
    return Conversation(
        [Message(cast(Role, each.role), each.content) for each in chat.messages],
        thinking=chat.thinking if chat.HasField("thinking") else None,
    )


def _response(events: list[Event]) -> GenerateResponse:
    new = Reply(events)
    response = GenerateResponse(
        text=new.joined("text"),
        reasoning=new.joined("reasoning"),
        tokens=new.tokens,
        logprobs=wire.logprobs_to_wire(new.logprobs),
        prompt_logprobs=wire.logprobs_to_wire(new.prompt_logprobs),
    )
    if new.finish:
        response.finish_reason = wire.FINISH_REASON_TO_WIRE[FinishReason(new.finish.cause)]
        response.usage.CopyFrom(gateway_pb2.Usage(**asdict(new.usage)))
    return response
