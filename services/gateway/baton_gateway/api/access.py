"""What stands before every HTTP route: the request id, CORS and the API key."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_gateway.request_context import ID_HEADER, given_id, id_header, new_id
from baton_gateway.tenant import ANONYMOUS
from baton_gateway.tenants.keys import Keys

_KEY_HEADERS = (b"authorization", b"x-api-key")  # OpenAI's and Anthropic's
_OPEN_PATHS = ("/health", "/health_generate")
_RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{fact}-{unit}"
    for fact in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]


class KeyGuard:
    """Stands before the router, so that no route can be left out. Sets `tenant` in the scope."""

    def __init__(self, app: ASGIApp, keys: Keys, refusal: Callable[[str], ASGIApp]):
        self._app = app
        self._keys = keys
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        presented = [value for name, value in scope["headers"] if name in _KEY_HEADERS]
        tenant = self._keys.identify(presented)
        if tenant is None and scope["path"] not in _OPEN_PATHS:
            return await self._refusal(scope["path"])(scope, receive, send)
        scope["tenant"] = tenant or ANONYMOUS
        return await self._app(scope, receive, send)


def with_cors(app: ASGIApp, origins: str | None) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/") for origin in origins.replace(",", " ").split()],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[ID_HEADER, "retry-after", *_RATE_LIMIT_HEADERS],
    )


def with_reply_headers(app: ASGIApp) -> ASGIApp:
    """A route may put a request's `reply_headers` in the scope. Any other reply gets an id."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = scope.get("reply_headers")
                added = added or id_header(given_id(Headers(scope=scope)) or new_id())
                message["headers"] = [*message["headers"], *Headers(added).raw]
            await send(message)

        await app(scope, receive, send_with_headers)

    return serve
