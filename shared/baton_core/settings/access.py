"""Keys, secrets and certificates."""

from pathlib import Path
from typing import Self

from pydantic import field_validator, model_validator

from baton_core.settings.fields import Section, setting

SECRETS = ("api_key", "admin_api_key", "mesh_secret")


class AccessSettings(Section):
    api_key: str | None = setting(
        None, "Key for every HTTP route but the health checks. Separate several with spaces."
    )
    admin_api_key: str | None = setting(
        None, "Key for the controls, such as /flush_cache. Separate several with spaces."
    )
    mesh_secret: str | None = setting(
        None,
        "Secret for every gRPC call and pairing. Default: --admin-api-key, or else --api-key.",
    )
    allowed_origins: str | None = setting(
        None, "Web origins that may call the API, separated by spaces, or * for all. Default: none."
    )
    tls_cert: Path | None = setting(None, "PEM certificate that puts every gRPC port behind TLS.")
    tls_key: Path | None = setting(None, "PEM private key of --tls-cert.")
    tls_ca: Path | None = setting(
        None, "PEM authority that signed the peers' certificates. Default: --tls-cert itself."
    )
    tls_server_name: str = setting("baton", "The name that peers' certificates must bear.")
    broker_ca: Path | None = setting(
        None, "PEM authority for tls:// NATS and rediss:// Redis. Default: the system's."
    )
    nats_creds: Path | None = setting(None, "A NATS credentials file, with a JWT and a seed.")
    nats_password: str | None = setting(
        None, "Password of the user in --nats-url, as it is, without a URL's escapes."
    )
    redis_password: str | None = setting(
        None, "Password for --redis-url, as it is, without a URL's escapes."
    )

    @field_validator(*SECRETS)
    @classmethod
    def _fits_a_header(cls, secret: str | None) -> str | None:
        if secret is None:
            return None
        secret = " ".join(secret.split())  # a file of secrets ends with a newline
        if not (secret and secret.isascii() and secret.isprintable()):
            raise ValueError("must be printable ASCII, and not empty")
        return secret

    @field_validator("tls_cert", "tls_key", "tls_ca", "broker_ca", "nats_creds")
    @classmethod
    def _is_readable(cls, path: Path | None) -> Path | None:
        try:
            if path is not None:
                path.open("rb").close()
        except OSError as error:
            raise ValueError(error.strerror) from None
        return path

    @model_validator(mode="after")
    def _check_tls_flags(self) -> Self:
        if (self.tls_cert or self.tls_key or self.tls_ca) and not (self.tls_cert and self.tls_key):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        return self

    @model_validator(mode="after")
    def _check_admin_keys(self) -> Self:
        if set(self.admin_keys) & set(self.api_keys):
            raise ValueError("--admin-api-key must differ from every --api-key")
        return self

    @property
    def api_keys(self) -> list[str]:
        return (self.api_key or "").split()

    @property
    def admin_keys(self) -> list[str]:
        return (self.admin_api_key or "").split()

    @property
    def secret(self) -> str | None:
        return self.mesh_secret or self.admin_api_key or self.api_key
