"""Who may call: bearer keys, the mesh's secret, and TLS."""

import hmac
import logging
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import grpc

from baton_core.errors import StartupError
from baton_core.network import is_loopback
from baton_core.settings import AccessSettings

log = logging.getLogger(__name__)

Metadata = tuple[tuple[str, str], ...]


def bare_key(value: str | bytes) -> bytes:
    """A header's value, without any `Bearer`."""
    offer = value.encode() if isinstance(value, str) else value
    return offer[7:].strip() if offer[:7].lower() == b"bearer " else offer


def match_key(presented: Iterable[str | bytes], keys: Iterable[str]) -> str | None:
    """The key that one of the values is, bare or after `Bearer`."""
    offers = list(map(bare_key, presented))
    return next(
        (key for key in keys for offer in offers if hmac.compare_digest(key.encode(), offer)), None
    )


def warn_if_exposed(host: str, key: object, flag: str) -> None:
    if not key and not is_loopback(host):
        log.warning("listening on %s without %s: anyone who can reach it may use it", host, flag)


@dataclass(frozen=True, slots=True)
class Tls:
    server: grpc.ServerCredentials
    client: grpc.ChannelCredentials
    server_name: str  # peers are dialled by address, which no certificate can foresee


@dataclass(frozen=True, slots=True)
class Trust:
    """How the services of one mesh know each other."""

    secret: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def of(cls, settings: AccessSettings) -> Self:
        return cls(settings.secret, _load_tls(settings))

    @property
    def metadata(self) -> Metadata:
        """Every call to a peer carries this."""
        return (("authorization", f"Bearer {self.secret}"),) if self.secret else ()

    def sign(self, name: str) -> bytes:
        """A key that only the mesh can derive from `name`. Empty if there is no secret."""
        return hmac.digest(self.secret.encode(), name.encode(), "sha256") if self.secret else b""


def _load_tls(settings: AccessSettings) -> Tls | None:
    certificate = settings.tls_cert
    key = settings.tls_key
    if certificate is None or key is None:
        return None
    authority = settings.tls_ca or certificate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # gRPC would only say that it cannot bind
    try:
        context.load_cert_chain(certificate, key, password="")
        context.load_verify_locations(authority)
    except ssl.SSLError as error:
        raise StartupError(
            "--tls-cert, --tls-key and --tls-ca must be PEM files, and the key must be the "
            f"certificate's own and have no password: {error.reason or error.strerror}"
        ) from None
    return Tls(
        grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())]),
        grpc.ssl_channel_credentials(authority.read_bytes()),
        settings.tls_server_name,
    )
