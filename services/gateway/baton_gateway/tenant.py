"""Whoever holds one key."""

import hashlib
from dataclasses import dataclass

from msgspec import json

from baton_core.generation import Caller


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    id: str | None = None  # stands for the key, in the store and at the workers
    weight: float = 1
    max_level: int | None = None  # its highest priority against others; higher goes first
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    shares_cache: bool = False
    is_admin: bool = False

    @property
    def has_limits(self) -> bool:
        return bool(self.max_concurrent_requests or self.tokens_per_minute)

    def caller(
        self,
        request_id: str,
        priority: int = 0,
        salts: tuple[str, str] = ("", ""),
        *,
        in_session: bool = False,
    ) -> Caller:
        """A higher `priority` goes first. `salts` are a request's `cache_salt` and `extra_key`."""
        scope = [None if self.shares_cache else self.id, *salts]
        return Caller(
            request_id,
            owner=self.id or "",
            tenant=self.name,
            weight=self.weight,
            priority=priority,
            level=priority if self.max_level is None else min(priority, self.max_level),
            cache_salt=hashlib.sha256(json.encode(scope)).digest() if any(scope) else b"",
            in_session=in_session,
        )


ANONYMOUS = Tenant("anonymous")


def id_of(key: bytes) -> str:
    """Stored sessions and responses are filed under this, so it must not change."""
    return hashlib.sha256(key).hexdigest()[:32]
