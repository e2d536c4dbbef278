"""The API key: which HTTP requests need one, and whose stored records a request may see."""

import hashlib
from collections.abc import Callable, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from baton_core.access import match_key

_KEY_HEADERS = (b"authorization", b"x-api-key")  # OpenAI's and Anthropic's
_OPEN_PATHS = ("/health", "/health_generate")


def tenant_of(key: str | None) -> str | None:
    """Stands for a key in the store."""
    return key and hashlib.sha256(key.encode()).hexdigest()[:32]


class KeyGuard:
    """Stands before the router, so that no route can be left out. Sets `tenant` in the scope."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], refusal: Callable[[str], ASGIApp]):
        self._app = app
        self._keys = keys
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        presented = [value for name, value in scope["headers"] if name in _KEY_HEADERS]
        key = match_key(presented, self._keys)
        if self._keys and key is None and scope["path"] not in _OPEN_PATHS:
            return await self._refusal(scope["path"])(scope, receive, send)
        scope["tenant"] = tenant_of(key)
        return await self._app(scope, receive, send)
