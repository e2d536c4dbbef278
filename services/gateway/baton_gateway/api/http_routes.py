"""The HTTP routes."""

import time
from collections.abc import Mapping
from functools import cache, partial
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from google.protobuf.message import Message
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_core import __version__
from baton_core.errors import RequestError
from baton_gateway.api.access import KeyGuard, with_cors, with_reply_headers
from baton_gateway.api.control_routes import ControlRoutes
from baton_gateway.api.expert_routes import add_expert_routes
from baton_gateway.api.route_handler import RouteHandler, failure_response, json_response, recorded
from baton_gateway.api.sglang_routes import add_sglang_routes
from baton_gateway.dialects import anthropic, chat, completions, responses, sglang, tokens
from baton_gateway.dialects.base import Body
from baton_gateway.dialects.responses.reader import ResponseReader
from baton_gateway.dialects.responses.store import ResponseStore
from baton_gateway.dialects.responses.stored import Paging
from baton_gateway.errors import (
    Failure,
    ForbiddenError,
    OverloadedError,
    StalledError,
    UnauthorizedError,
    UnavailableError,
    describe,
)
from baton_gateway.gateway import Gateway
from baton_gateway.status_page import status_page
from baton_gateway.store.records import StoreError
from baton_proto.v1.worker_pb2 import WorkerStatus

_POSTS: dict[str, type[Body]] = {
    "/v1/chat/completions": chat.ChatRequest,
    "/v1/completions": completions.CompletionRequest,
    "/v1/responses": responses.ResponseRequest,
    "/v1/messages": anthropic.MessagesRequest,
    "/v1/messages/count_tokens": anthropic.CountTokensRequest,
    "/generate": sglang.GenerateRequest,
    "/tokenize": tokens.TokenizeRequest,
    "/detokenize": tokens.DetokenizeRequest,
}
_EXPECTED_ERRORS = (
    *(RequestError, StoreError, UnavailableError, UnauthorizedError, ForbiddenError),
    *(OverloadedError, StalledError),
)
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


def create_app(gateway: Gateway) -> ASGIApp:
    """The POSTs bypass FastAPI, whose layers would slow every token and every refusal."""
    handlers = {path: RouteHandler(gateway, body) for path, body in _POSTS.items()}
    app = _fastapi_app(gateway, handlers)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        handler = handlers.get(scope["path"]) if scope["method"] == "POST" else None
        await (handler or app)(scope, receive, send)

    guarded = KeyGuard(route, gateway.keys, _refuse_caller)
    return with_reply_headers(with_cors(guarded, gateway.settings.allowed_origins))


def _fastapi_app(gateway: Gateway, handlers: Mapping[str, RouteHandler]) -> FastAPI:
    # The interactive pages would load their scripts from a third party.
    app = FastAPI(title="Baton", version=__version__, docs_url=None, redoc_url=None)
    for path, handler in handlers.items():  # so that another method gets a 405
        app.router.routes.append(Route(path, handler, methods=["POST"]))
    _add_status_routes(app, gateway)
    _add_model_routes(app, gateway)
    _add_session_routes(app, gateway)
    _add_response_routes(app, gateway)
    add_sglang_routes(app, gateway)
    add_expert_routes(app, gateway)
    ControlRoutes(gateway).add_to(app)
    app.add_exception_handler(HTTPException, _refuse_route)
    app.add_exception_handler(RequestValidationError, _refuse_query)
    for expected in _EXPECTED_ERRORS:
        app.add_exception_handler(expected, _refuse_request)
    app.openapi = cache(lambda: _openapi(app))  # type: ignore[method-assign]
    return app


def _add_status_routes(app: FastAPI, gateway: Gateway) -> None:
    router = gateway.router

    @app.get("/", summary="The status page.")
    async def page() -> Response:
        return status_page()

    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="200 only when a request would be served.")
    async def health() -> Response:
        await gateway.check_health()
        return json_response({"status": "ok"})

    @app.get("/workers", summary="The workers that answer now.")
    async def workers() -> Response:
        statuses = sorted(await router.probe(), key=lambda status: (status.role, status.id))
        return json_response([_describe_worker(status) for status in statuses])

    @app.get("/metrics", summary="This gateway's metrics and the workers', for Prometheus.")
    async def metrics() -> Response:
        text = gateway.metrics.render(await router.probe())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_model_routes(app: FastAPI, gateway: Gateway) -> None:
    model = gateway.model
    entry = {"object": "model", "created": int(time.time()), "owned_by": "baton"}

    def describe_model(name: str) -> dict[str, Any]:
        return {"id": name} | entry | {"max_model_len": gateway.router.context_length()}

    @app.get("/v1/models", summary="The names that the model is served under.")
    async def list_models() -> Response:
        entries = list(map(describe_model, gateway.names.names))
        return json_response({"object": "list", "data": entries})

    @app.get("/v1/models/{name:path}", summary="The model, by its name.")
    async def read_model(name: str) -> Response:
        if not name:
            return await list_models()
        gateway.names.check(name)
        return json_response(describe_model(name))

    @app.get("/tokenizer_info", summary="The tokenizer's named tokens, and the chat template.")
    async def tokenizer_info() -> Response:
        return json_response({**model.tokenizer.named_tokens, "chat_template": model.template})


def _add_session_routes(app: FastAPI, gateway: Gateway) -> None:
    path = "/v1/sessions/{session_id:path}"

    @app.get(path, summary="A session's placement, turns and usage.")
    async def read_session(session_id: str, request: Request) -> Response:
        return json_response(await gateway.sessions.describe(request["tenant"].id, session_id))

    @app.delete(path, summary="Forget a session.")
    async def delete_session(session_id: str, request: Request) -> Response:
        return json_response(await gateway.sessions.delete(request["tenant"].id, session_id))


def _add_response_routes(app: FastAPI, gateway: Gateway) -> None:
    path = "/v1/responses/{response_id}"
    open_request = partial(recorded, gateway, path)

    @app.get(path, summary="A stored response.")
    async def read_response(response_id: str, request: Request, stream: bool = False) -> Response:
        if stream:
            raise RequestError("stream is not supported.", "stream", "unsupported_parameter")
        with open_request(request) as context:
            response = await ResponseReader(gateway, context).get(response_id)
            return await context.offload(lambda: json_response(response.json()))

    @app.get(f"{path}/input_items", summary="A page of a stored response's input.")
    async def list_input(
        response_id: str, request: Request, paging: Annotated[Paging, Query()]
    ) -> Response:
        with open_request(request) as context:
            response = await ResponseReader(gateway, context).get(response_id)
            return await context.offload(lambda: json_response(response.input_page(paging)))

    @app.delete(path, summary="Delete a stored response.")
    async def delete_response(response_id: str, request: Request) -> Response:
        with open_request(request) as context:
            await ResponseStore(gateway, context).delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _describe_worker(status: WorkerStatus) -> dict[str, Any]:
    """`checkpoint` is the best digest that the worker gives: release 0.1.0 samples the weights."""
    return _as_plain_json(status) | {"checkpoint": status.weights_digest or status.checkpoint}


def _as_plain_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON has 64-bit integers as strings."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float):
            return value
        return dict(value) if hasattr(value, "items") else list(value)

    return {name: plain(getattr(message, name)) for name in message.DESCRIPTOR.fields_by_name}


def _refuse_caller(path: str) -> Response:
    message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
    failure = Failure(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")
    if path == "/":  # the page holds no data, and asks for the key
        return status_page(failure.status, failure.headers)
    return failure_response(failure, _POSTS.get(path, Body))


async def _refuse_request(request: Request, error: Exception) -> Response:
    return failure_response(describe(error))


async def _refuse_query(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    field = first["loc"][-1]
    return await _refuse_request(request, RequestError(f"{field}: {first['msg']}.", field))


async def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    failure = Failure(status, f"{status.phrase}: {request.method} {request.url.path}")
    if request.url.path == "/v1/responses" and request.headers.get("upgrade") == "websocket":
        # At this status Codex turns to HTTP at once. At any other it retries for seconds.
        failure = Failure(HTTPStatus.UPGRADE_REQUIRED, "Use POST; there are no WebSockets here.")
    response = failure_response(failure, _POSTS.get(request.url.path, Body))
    response.headers.update(error.headers or {})
    return response


def _openapi(app: FastAPI) -> dict[str, Any]:
    """FastAPI does not see the bodies, since `RouteHandler` reads them off the event loop."""
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, bodies = models_json_schema(
        [(body, "validation") for body in _POSTS.values()], ref_template=_SCHEMA_REFERENCE
    )
    spec["components"]["schemas"] |= bodies["$defs"]
    posts = {path: {"post": _post_operation(path, body)} for path, body in _POSTS.items()}
    spec["paths"] = posts | spec["paths"]
    return spec


def _post_operation(path: str, body: type[Body]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMA_REFERENCE.format(model=body.__name__)}
    success = {
        "description": "Successful Response",
        "content": {"application/json": {"schema": {}}},
    }
    return {
        "summary": body.__doc__,
        "operationId": f"post{path.replace('/', '_')}_post",
        "requestBody": {"content": {"application/json": {"schema": schema}}, "required": True},
        "responses": {"200": success},
    }
