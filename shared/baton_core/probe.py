"""A container's health check: `python -m baton_core.probe` succeeds while its worker is serving.

It reads the worker's own `BATON_*` variables, so it speaks TLS if the worker does. It reads only
those that it needs, since others may be incomplete without the worker's flags.
"""

import asyncio
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from baton_core.access import Trust
from baton_core.network import join_address
from baton_core.rpc import cause_of, open_channel
from baton_core.settings import AccessSettings, MeshSettings

_TIMEOUT_SECONDS = 5


async def _problem(mesh: MeshSettings, access: AccessSettings) -> str | None:
    address = join_address(mesh.peer_host, mesh.port or 0)
    async with open_channel(address, Trust.of(access).tls) as channel:
        try:
            reply = await HealthStub(channel).Check(HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            return f"{address} does not answer: {cause_of(error)}"
    return None if reply.status == HealthCheckResponse.SERVING else f"{address} is not serving"


if __name__ == "__main__":
    sys.exit(asyncio.run(_problem(MeshSettings(), AccessSettings())))
