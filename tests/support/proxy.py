"""A reverse proxy that serves gateways under a path prefix, taking them in strict turns."""

from contextlib import asynccontextmanager, suppress
from itertools import cycle

import aiohttp
from aiohttp import web

from baton_core.network import LOOPBACK, free_port

_FORWARDED = ("authorization", "content-type", "content-security-policy")


def _forwarded(headers):
    return {name: headers[name] for name in _FORWARDED if name in headers}


@asynccontextmanager
async def proxy(**gateways_by_prefix):
    """Yields its URL. A reply that breaks off upstream ends quietly, as with many proxies."""
    upstreams = {prefix: cycle(urls) for prefix, urls in gateways_by_prefix.items()}

    async def forward(request):
        prefix, _, path = request.path[1:].partition("/")
        if prefix not in upstreams:
            raise web.HTTPNotFound
        url = f"{next(upstreams[prefix])}/{path}"
        body = await request.read()
        try:
            upstream = await client.request(
                request.method, url, data=body, headers=_forwarded(request.headers)
            )
        except aiohttp.ClientError:
            raise web.HTTPBadGateway from None
        response = web.StreamResponse(status=upstream.status, headers=_forwarded(upstream.headers))
        with suppress(aiohttp.ClientError, ConnectionError):
            async with upstream:
                await response.prepare(request)
                async for data in upstream.content.iter_any():
                    await response.write(data)
        return response

    app = web.Application()
    port = free_port()
    app.router.add_route("*", "/{path:.*}", forward)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    async with aiohttp.ClientSession() as client:
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, port).start()
            yield f"http://{LOOPBACK}:{port}"
        finally:
            await runner.cleanup()
