"""gRPC servers and channels, configured the same way in every service."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton_core.network import join_address, listen

_OPTIONS = [
    # A long prompt with its log-probabilities passes the default of 4 MiB.
    ("grpc.max_receive_message_length", 256 << 20),
    # Pings end the calls to a peer that is frozen or unreachable.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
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
    ("grpc.enable_http_proxy", 0),  # the mesh is never behind the user's web proxy
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)


class RpcServer:
    """A server with health and reflection. It takes its port at once, and serves from `start`."""

    def __init__(self, host: str, port: int) -> None:
        listen(host, port).close()  # gRPC's own error does not say why a bind failed
        self.server = grpc.aio.server(options=_SERVER_OPTIONS)
        self.port = self.server.add_insecure_port(join_address(host, port))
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

    async def stop(self) -> None:
        await self.server.stop(grace=None)
