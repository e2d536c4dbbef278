"""The controls, under SGLang's and vLLM's route names."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import Field

from baton_core.errors import RequestError
from baton_core.generation import TIERS
from baton_gateway.api.route_handler import json_response, recorded
from baton_gateway.controls import Controls
from baton_gateway.dialects.base import Fields, Json, RequestId
from baton_gateway.gateway import Gateway
from baton_gateway.request_context import RequestContext

F = TypeVar("F", bound=Fields)
Control = Callable[[Request, RequestContext], Awaitable[Json]]

_GET_OR_POST = ("GET", "POST")  # as in SGLang
_MOST_IDS = 256


class AbortBody(Fields):
    rid: RequestId = ""
    request_id: RequestId = ""
    request_ids: Annotated[list[RequestId], Field(max_length=_MOST_IDS)] = []
    abort_all: bool = False


class ProfileBody(Fields):
    num_steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    output_dir: str | None = None


class ControlRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._controls = Controls(gateway)

    def add_to(self, app: FastAPI) -> None:
        def add(
            path: str,
            control: Control,
            *methods: str,
            body: type[Fields] | None = None,
            for_all: bool = False,
        ) -> None:
            async def serve(request: Request) -> Response:
                with recorded(self._gateway, path, request) as context:
                    if not for_all:
                        self._gateway.keys.check_admin(context.tenant)
                    return json_response(await control(request, context))

            for method in methods:
                extra = _describe_body(body) if body and method == "POST" else None
                summary = control.__doc__
                app.add_api_route(
                    path, serve, methods=[method], summary=summary, openapi_extra=extra
                )

        add("/flush_cache", self._flush, *_GET_OR_POST)
        add("/reset_prefix_cache", self._reset, "POST")
        add("/clear_hicache_storage_backend", self._clear_disk, *_GET_OR_POST)
        add("/hicache/storage-backend/clear", self._clear_disk, "POST")
        add("/requests", self._list, "GET")
        add("/abort_request", self._abort, "POST", body=AbortBody, for_all=True)
        add("/abort_requests", self._abort, "POST", body=AbortBody, for_all=True)
        add("/workers/{worker}", self._drain, "DELETE")
        add("/start_profile", self._start_profile, *_GET_OR_POST, body=ProfileBody)
        add("/stop_profile", self._stop_profile, *_GET_OR_POST)

    async def _flush(self, request: Request, context: RequestContext) -> Json:
        """Empty the prefix cache in every tier, or in those that `?tier=` names."""
        named = request.query_params.getlist("tier")
        if not set(named) <= set(TIERS):
            raise RequestError(f"tier must be one of {', '.join(TIERS)}.", "tier")
        return await self._controls.flush([tier for tier in TIERS if tier in named or not named])

    async def _reset(self, request: Request, context: RequestContext) -> Json:
        """Empty the prefix cache on the devices, and with `?reset_external=true` in every tier."""
        is_everywhere = request.query_params.get("reset_external", "").lower() in ("1", "true")
        return await self._controls.flush(TIERS if is_everywhere else TIERS[:1])

    async def _clear_disk(self, request: Request, context: RequestContext) -> Json:
        """Remove this model's files from the disk tier."""
        return await self._controls.flush(["disk"])

    async def _list(self, request: Request, context: RequestContext) -> Json:
        """The requests that the workers hold."""
        return await self._controls.list_requests()

    async def _abort(self, request: Request, context: RequestContext) -> Json:
        """End a request by its id. An ordinary key can end only its own."""
        body = await self._read(AbortBody, request, context)
        if body.abort_all:
            self._gateway.keys.check_admin(context.tenant)
            return await self._controls.abort(None, context.tenant)
        if not (ids := list(filter(None, [body.rid, body.request_id, *body.request_ids]))):
            raise RequestError("Give the request's id as rid, or else abort_all.", "rid")
        return await self._controls.abort(ids, context.tenant)

    async def _drain(self, request: Request, context: RequestContext) -> Json:
        """Have one worker finish its requests and exit."""
        return await self._controls.drain(request.path_params["worker"])

    async def _start_profile(self, request: Request, context: RequestContext) -> Json:
        """Start a torch profile on every rank."""
        body = await self._read(ProfileBody, request, context)
        answer = await self._controls.start_profile(body.num_steps or 0)
        warnings = ["output_dir has no effect: the files go to --profile-dir."]
        return answer | {"warnings": warnings if body.output_dir else []}

    async def _stop_profile(self, request: Request, context: RequestContext) -> Json:
        """Stop the profile, and name its files."""
        return await self._controls.stop_profile()

    async def _read(self, kind: type[F], request: Request, context: RequestContext) -> F:
        with self._gateway.uploads.open(context.tenant.id) as upload:
            await self._gateway.uploads.read(request, upload)
            context.size = upload.size
            return await context.offload(kind.parse, upload.content() or b"{}")


def _describe_body(body: type[Fields]) -> Json:
    return {"requestBody": {"content": {"application/json": {"schema": body.model_json_schema()}}}}
