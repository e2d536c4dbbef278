"""The gateway as a process: HTTP and gRPC in front of the workers that it discovers."""

import asyncio
import logging
import socket
from collections.abc import Generator
from contextlib import AsyncExitStack, contextmanager

import uvicorn

from baton_core import network
from baton_core.discovery import Discovery, NatsDiscovery, StaticDiscovery
from baton_core.errors import StartupError
from baton_core.rpc import RpcServer
from baton_core.sessions import MemoryStore, RedisStore
from baton_core.settings import Settings
from baton_gateway import grpc_api
from baton_gateway.gateway import Gateway
from baton_gateway.http_api import create_app
from baton_gateway.model import Model
from baton_gateway.routing import Router
from baton_proto.v1.gateway_pb2_grpc import add_GatewayServicer_to_server

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Raise StartupError if the tokenizer, the template or a parser's name is wrong."""
    Model(settings)


async def serve(settings: Settings) -> None:
    """Serve until cancelled."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(network.listen(settings.host, settings.gateway_port))
        rpc = RpcServer(settings.host, settings.grpc_port)
        discovery = _discovery(settings)
        sessions = RedisStore(settings.redis_url) if settings.redis_url else MemoryStore()
        for service in (discovery, sessions):
            stack.push_async_callback(service.close)
            await service.start()
        router = Router(settings.model_name, discovery, sessions, settings.await_workers)
        stack.push_async_callback(router.close)
        model = await asyncio.to_thread(Model, settings)
        model.warn_of_mismatch()
        gateway = Gateway(model, router, sessions)

        add_GatewayServicer_to_server(grpc_api.GatewayServicer(gateway), rpc.server)
        stack.push_async_callback(rpc.stop)
        await rpc.start(grpc_api.SERVICE_NAME)
        log.info(
            "Gateway for %s: HTTP on %s, gRPC on %s",
            model.name,
            network.join_address(settings.host, listener.getsockname()[1]),
            network.join_address(settings.host, rpc.port),
        )
        await _serve_http(gateway, listener)


def _discovery(settings: Settings) -> Discovery:
    if settings.nats_url:
        return NatsDiscovery(settings.nats_url)
    addresses = (settings.worker_addresses or "").replace(",", " ").split()
    if not addresses:
        raise StartupError("a gateway needs --nats-url or --worker-addresses to find its workers")
    for address in addresses:
        try:
            network.split_address(address)
        except ValueError as error:
            raise StartupError(f"--worker-addresses: {error}") from None
    return StaticDiscovery(addresses)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # signals are the command's business


async def _serve_http(gateway: Gateway, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(gateway),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        # Longer than clients keep an idle connection, so that none sends on one as it closes.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=1,
    )
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # its request ends as if the client had left
        await serving
        raise
