"""The URLs of NATS and Redis, with the credentials taken out before anything can quote them."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

from baton_core.errors import StartupError

# urllib would end the credentials at a "/", "?" or "#" in the password, and take its start for the
# host. Here they run to the last "@", unless that is in an option such as `?password=`.
_URL = re.compile(
    r"""
    (?:(?P<scheme>[a-z+]+)://)?
    (?:(?P<login>(?:(?!\?(?:[^@]*&)?\w*(?:password|name)=).)*)@)?
    (?P<hosts>[^/?]*)
    (?P<path>[^?]*)
    (?:\?(?P<query>.*))?
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class BrokerUrl:
    """`SCHEME://USERNAME:PASSWORD@HOST:PORT,HOST:PORT/PATH?OPTIONS`, with any part left out."""

    scheme: str
    hosts: tuple[str, ...]  # each with its port, if it has one
    path: str
    username: str | None = field(repr=False)  # NATS takes a lone one as a token
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str, flag: str) -> Self:
        parts = _URL.fullmatch(url.strip())
        assert parts, "every part is optional"
        hosts = tuple(host.strip() for host in parts["hosts"].split(",") if host.strip())
        if not all(map(_is_host, hosts)):
            raise StartupError(f"{flag}: expected SCHEME://[USER:PASSWORD@]HOST[:PORT]")
        username, _, password = (parts["login"] or "").partition(":")
        return cls(
            scheme=(parts["scheme"] or "").lower(),
            hosts=hosts,
            path=parts["path"],
            username=unquote(username) or None,
            password=unquote(password) or None,
            options=dict(parse_qsl(parts["query"] or "")),
        )


def _is_host(host: str) -> bool:
    try:
        return urlsplit(f"//{host}").port != 0
    except ValueError:
        return False
