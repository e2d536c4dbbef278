"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from google.protobuf.message import Message
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from baton_gateway.dialects import anthropic, chat, completions, responses, tokens
from baton_gateway.dialects.base import Body
from baton_gateway.errors import Failure, UnavailableError, describe
from baton_gateway.exchange import Exchange, json_response
from baton_gateway.gateway import Gateway

_POSTS: dict[str, type[Body]] = {
    "/v1/chat/completions": chat.ChatRequest,
    "/v1/completions": completions.CompletionRequest,
    "/v1/responses": responses.ResponseRequest,
    "/v1/messages": anthropic.MessagesRequest,
    "/v1/messages/count_tokens": anthropic.CountTokensRequest,
    "/tokenize": tokens.TokenizeRequest,
    "/detokenize": tokens.DetokenizeRequest,
}
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


def create_app(gateway: Gateway) -> FastAPI:
    # The interactive pages would load their scripts from a third party.
    app = FastAPI(title="Baton", version=version("baton-serve"), docs_url=None, redoc_url=None)
    for path, body in _POSTS.items():
        schema = {"$ref": _SCHEMA_REFERENCE.format(model=body.__name__)}
        content = {"application/json": {"schema": schema}}
        app.post(
            path,
            summary=body.__doc__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(_post_handler(gateway, body))
    _add_status_routes(app, gateway)
    app.add_exception_handler(HTTPException, _refuse_route)
    app.openapi = cache(lambda: _openapi(app))  # type: ignore[method-assign]
    return app


def _post_handler(gateway: Gateway, body: type[Body]) -> Callable[[], Awaitable[Response]]:
    async def post() -> Response:
        return Exchange(gateway, body)

    return post


def _add_status_routes(app: FastAPI, gateway: Gateway) -> None:
    model, router, started = gateway.model, gateway.router, int(time.time())

    @app.get("/health", summary="200 only when a request would be served.")
    async def health() -> Response:
        try:
            await router.check_health()
        except UnavailableError as error:
            failure = describe(error)
            return json_response(Body.error_body(failure), failure.status)
        return json_response({"status": "ok"})

    @app.get("/workers", summary="The workers that answer now.")
    async def workers() -> Response:
        statuses = sorted(await router.probe(), key=lambda status: (status.role, status.id))
        return json_response([_as_plain_json(status) for status in statuses])

    @app.get("/v1/models", summary="The one model that is served.")
    async def models() -> Response:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "baton"}
        limit = router.context_length() if router.workers("decode") else None
        return json_response({"object": "list", "data": [entry | {"max_model_len": limit}]})

    @app.get("/tokenizer_info", summary="The tokenizer's named tokens, and the chat template.")
    async def tokenizer_info() -> Response:
        return json_response({**model.tokenizer.named_tokens, "chat_template": model.template})


def _as_plain_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON has 64-bit integers as strings."""
    values = {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
    return {name: dict(v) if hasattr(v, "items") else v for name, v in values.items()}


async def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    failure = Failure(status, f"{status.phrase}: {request.method} {request.url.path}")
    response = json_response(_POSTS.get(request.url.path, Body).error_body(failure), status)
    response.headers.update(error.headers or {})
    return response


def _openapi(app: FastAPI) -> dict[str, Any]:
    """FastAPI does not see the bodies, since `Exchange` reads them off the event loop."""
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, bodies = models_json_schema(
        [(body, "validation") for body in _POSTS.values()], ref_template=_SCHEMA_REFERENCE
    )
    return spec | {"components": {"schemas": bodies["$defs"]}}
