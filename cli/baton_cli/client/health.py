"""Asks a gateway whether it would serve a request."""

import asyncio
import http.client
from contextlib import closing


async def is_healthy(host: str, port: int) -> bool:
    return await asyncio.to_thread(_answers_ok, host, port)


def _answers_ok(host: str, port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False
