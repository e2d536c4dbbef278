"""The page at `/`. It holds no data: its script asks the other routes, with the user's key."""

from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse

_SCRIPTS = ("common.js", "figures.js", "mesh.js", "turn.js", "chat.js", "main.js")


def status_page(status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    document, policy = _assemble()
    return HTMLResponse(document, status, {"content-security-policy": policy, **(headers or {})})


@cache
def _assemble() -> tuple[str, str]:
    """One document, and a policy under which only its own script runs and no text turns markup."""
    style = _read("style.css")
    script = "\n".join(map(_read, _SCRIPTS))
    policy = [
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",
    ]
    return Template(_read("index.html")).substitute(style=style, script=script), "; ".join(policy)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
