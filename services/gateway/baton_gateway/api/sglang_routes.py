"""SGLang's routes that describe a server and check its health."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from http import HTTPStatus

from fastapi import FastAPI, Response

from baton_core import __version__
from baton_core.tasks import first_of
from baton_gateway.api.route_handler import json_response
from baton_gateway.dialects.base import Json
from baton_gateway.dialects.sglang.writer import WEIGHT_VERSION
from baton_gateway.errors import OverloadedError, UnavailableError, describe
from baton_gateway.gateway import Gateway
from baton_gateway.request import Request
from baton_gateway.tenant import ANONYMOUS
from baton_proto.v1.worker_pb2 import WorkerStatus

_HEALTH_PATH = "/health_generate"
_HEALTH_TIMEOUT_SECONDS = 20  # as in SGLang
_HEALTH_REUSE_SECONDS = 1
_BUSY_POLL_SECONDS = 1


def add_sglang_routes(app: FastAPI, gateway: Gateway) -> None:
    health_check = _HealthCheck(gateway)

    @app.get("/get_model_info", summary="The older name of /model_info.")
    @app.get("/model_info", summary="The model, in SGLang's form.")
    async def model_info() -> Response:
        return json_response(_describe_model(gateway))

    @app.get("/get_server_info", summary="The older name of /server_info.")
    @app.get("/server_info", summary="The decode workers' settings and acceptance length.")
    async def server_info() -> Response:
        if not (workers := await gateway.router.probe("decode")):
            raise gateway.router.no_worker_error()
        return json_response(_describe_model(gateway) | _describe_workers(workers))

    @app.get(_HEALTH_PATH, summary="200 only when the model generates a token.")
    async def health_generate() -> Response:
        await health_check.run()
        return json_response({"status": "ok"})


def _describe_model(gateway: Gateway) -> Json:
    return {
        "model_path": gateway.settings.model_path,
        "tokenizer_path": gateway.settings.model_path,
        "served_model_name": gateway.model.name,
        "is_generation": True,
        "preferred_sampling_params": None,
        "weight_version": WEIGHT_VERSION,
        "has_image_understanding": False,
        "has_audio_understanding": False,
    }


def _describe_workers(workers: Sequence[WorkerStatus]) -> Json:
    """From what they report, and never from the settings, which hold secrets."""
    smallest = min(workers, key=lambda worker: (worker.context_length, worker.id))
    cache_tokens = smallest.pages_total * smallest.page_size // smallest.dp_size
    # One state stands for the mesh, because some readers look only at the first.
    state: Json = {"memory_usage": {"token_capacity": cache_tokens}}
    if steps := sum(worker.verify_steps for worker in workers):
        accepted = sum(worker.accepted_tokens for worker in workers)
        state["avg_spec_accept_length"] = 1 + accepted / steps
    return {
        "version": __version__,
        "context_length": smallest.context_length,
        "max_req_input_len": smallest.context_length - 1,
        "max_total_num_tokens": cache_tokens,
        "max_running_requests": smallest.max_running,
        "max_queued_requests": smallest.max_queued,
        "chunked_prefill_size": smallest.chunk_size,
        "page_size": smallest.page_size,
        "disable_radix_cache": not smallest.prefix_cache,
        "tp_size": smallest.ranks,
        "dp_size": smallest.dp_size,
        "device": smallest.device,
        "dtype": smallest.dtype,
        "kv_cache_dtype": smallest.kv_cache_dtype,
        "quantization": smallest.quantization or None,
        "speculative_algorithm": smallest.speculation or None,
        "internal_states": [state],
    }


class _HealthCheck:
    """Its route needs no key, so all callers share one request at a time, and reuse its result."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._lock = asyncio.Lock()
        self._problem: str | None = None
        self._expires = 0.0

    async def run(self) -> None:
        async with self._lock:
            if time.monotonic() >= self._expires:
                self._problem = await self._find_problem()
                self._expires = time.monotonic() + _HEALTH_REUSE_SECONDS
            if self._problem:
                raise UnavailableError(self._problem)

    async def _find_problem(self) -> str | None:
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
                await self._gateway.check_health()
                with suppress(OverloadedError):
                    await first_of(self._generate_token(), self._wait_for_other_tokens())
                    return None
                await self._wait_for_other_tokens()
        except TimeoutError:
            return f"No token was generated within {_HEALTH_TIMEOUT_SECONDS} s."
        except Exception as error:
            return describe(error).message
        return None

    async def _generate_token(self) -> None:
        gateway = self._gateway
        with gateway.open_request(_HEALTH_PATH, {}, ANONYMOUS) as context:
            try:
                plan = await gateway.plan(Request([[0]], max_tokens=1), context)
                async with aclosing(gateway.run(plan, context)) as updates:
                    async for _ in updates:
                        pass
            except Exception as error:
                context.fail(error)
                raise
            context.status = HTTPStatus.OK

    async def _wait_for_other_tokens(self) -> None:
        """A mesh that is too busy for the check's request is healthy while others get tokens."""
        before = self._count_output_tokens()
        while self._count_output_tokens() == before:  # noqa: ASYNC110 (no event tells of it)
            await asyncio.sleep(_BUSY_POLL_SECONDS)

    def _count_output_tokens(self) -> float:
        [metric] = self._gateway.metrics.output_tokens.collect()
        return metric.samples[0].value
