"""gRPC servers and channels, configured the same way in every service."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton_core.access import Tls, match_key
from baton_core.network import join_address, listen

Context = grpc.aio.ServicerContext[Any, Any]
IsAllowed = Callable[[Sequence[str | bytes]], object]  # given a call's `authorization` values

_TIMEOUT_MS = 5_000  # for a peer that is frozen or unreachable
_OPTIONS = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", _TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
]
_CHANNEL_OPTIONS = [
    *_OPTIONS,
    # A long prompt with its log-probabilities passes the default of 4 MiB.
    ("grpc.max_receive_message_length", 256 << 20),
    # Or the window grows to hold seconds of steps, which a worker would otherwise have merged.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_http_proxy", 0),  # the mesh is never behind the user's web proxy
    ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit a dead peer's back-off
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.min_reconnect_backoff_ms", _TIMEOUT_MS),  # despite its name, the time to connect
]
_HEALTH_CHECK = f"/{health.SERVICE_NAME}/Check"


def open_channel(address: str, tls: Tls | None = None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
    name = ("grpc.ssl_target_name_override", tls.server_name)
    return grpc.aio.secure_channel(address, tls.client, options=[*_CHANNEL_OPTIONS, name])


def cause_of(error: grpc.aio.AioRpcError) -> str:
    return error.details() or error.code().name


def metadata_of(context: Context) -> dict[str, str]:
    pairs = context.invocation_metadata() or ()
    return {name: value for name, value in pairs if isinstance(value, str)}


def authorizations(metadata: Iterable[tuple[str, str | bytes]] | None) -> list[str | bytes]:
    return [value for name, value in metadata or () if name == "authorization"]


class RpcServer:
    """A server with health and reflection. It takes its port at once, and serves from `start`.

    Given a `secret`, every call but the health check must present it, or else pass `is_allowed`.
    Given only `is_allowed`, it must pass that.
    """

    def __init__(
        self,
        host: str,
        port: int,
        secret: str | None = None,
        tls: Tls | None = None,
        *,
        is_allowed: IsAllowed | None = None,
        max_message_bytes: int = 32 << 20,  # a request is parsed on the event loop
    ) -> None:
        listen(host, port).close()  # gRPC's own error does not say why a bind failed
        guards = [_Guard(secret, is_allowed)] if secret or is_allowed else []
        options = [*_SERVER_OPTIONS, ("grpc.max_receive_message_length", max_message_bytes)]
        self.server = grpc.aio.server(options=options, interceptors=guards)
        address = join_address(host, port)
        if tls is None:
            self.port = self.server.add_insecure_port(address)
        else:
            self.port = self.server.add_secure_port(address, tls.server)
        self._health = health.aio.HealthServicer()
        self._services: tuple[str, ...] = ()

    async def start(self, *services: str) -> None:
        """Serve the servicers added to `server`; `services` are their full names."""
        self._services = services
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            (*services, health.SERVICE_NAME, reflection.SERVICE_NAME), self.server
        )
        await self.set_serving(True)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, status.SERVING if serving else status.NOT_SERVING)

    async def stop(self, grace: float | None = None) -> None:
        await self.server.stop(grace)


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str | None, is_allowed: IsAllowed | None) -> None:
        self._secrets = [secret] if secret else []
        self._is_allowed = is_allowed or (lambda presented: False)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        call = handler_call_details
        presented = authorizations(call.invocation_metadata)
        has_secret = match_key(presented, self._secrets)
        if call.method == _HEALTH_CHECK or has_secret or self._is_allowed(presented):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "the key or mesh secret is missing or wrong"
    )
