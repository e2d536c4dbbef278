"""The gateway as a process: HTTP and gRPC in front of the workers that it discovers."""

import asyncio
import logging
import secrets
from contextlib import AsyncExitStack

from baton_core import network
from baton_core.access import Trust, warn_if_exposed
from baton_core.process import Drain
from baton_core.rpc import RpcServer
from baton_core.settings import Settings
from baton_core.tasks import Background, first_of
from baton_core.tracing import Tracing
from baton_gateway import limits
from baton_gateway.api.grpc_servicer import SERVICE_NAME, GatewayServicer
from baton_gateway.api.http_routes import create_app
from baton_gateway.api.http_server import serving_http
from baton_gateway.gateway import Gateway
from baton_gateway.model import Model
from baton_gateway.routing.discovery import discover
from baton_gateway.routing.router import Router
from baton_gateway.store.records import MemoryStore, RedisStore
from baton_gateway.tenants.keys import Keys

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Raise StartupError if the tokenizer, the template, a parser or the keys file is wrong."""
    Keys(settings)
    Model(settings)


async def serve(settings: Settings, drain: Drain) -> None:
    """Serve until drained or cancelled."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(network.listen(settings.host, settings.gateway_port))
        trust = Trust.of(settings)
        keys = Keys(settings)
        rpc = RpcServer(
            settings.host,
            settings.grpc_port,
            trust.secret,
            trust.tls,
            is_allowed=keys.identify if keys.are_required else None,
            max_message_bytes=limits.BODY_BYTES,
        )
        warn_if_exposed(settings.host, keys.are_required, "--api-key")
        tracing = Tracing(settings, "gateway", f"gateway-{secrets.token_hex(4)}")
        stack.push_async_callback(tracing.close)
        discovery = discover(settings, trust)
        router = Router(settings.model_name, discovery, settings.await_workers)
        store = RedisStore(settings) if settings.redis_url else MemoryStore()
        for service in (discovery, store):
            stack.push_async_callback(service.close)
            await service.start()
        model = await asyncio.to_thread(Model, settings)
        model.warn_of_mismatch()
        gateway = Gateway(settings, model, router, store, keys, tracing, drain)
        stack.push_async_callback(gateway.close)
        upkeep = Background()  # which goes on while the gateway drains
        stack.push_async_callback(upkeep.close)
        upkeep.start(gateway.limiter.renew_leases())
        if settings.api_keys_file:
            upkeep.start(keys.follow_file(settings.api_keys_file))

        GatewayServicer(gateway).add_to(rpc.server)
        stack.push_async_callback(rpc.stop)
        await rpc.start(SERVICE_NAME)
        http = await stack.enter_async_context(serving_http(create_app(gateway), listener))
        log.info(
            "Gateway for %s: HTTP on %s, gRPC on %s",
            model.name,
            network.join_address(settings.host, listener.getsockname()[1]),
            network.join_address(settings.host, rpc.port),
        )
        await first_of(drain.begun(), asyncio.shield(http.serving), gateway.reclaimer.run())
        await rpc.set_serving(False)
        await drain.finish(lambda: not (gateway.in_flight or http.has_unsent_bytes))
        await rpc.stop(grace=1)
