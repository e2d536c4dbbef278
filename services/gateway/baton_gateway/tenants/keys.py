"""Which tenant a key belongs to, by the flags and by the keys file as it is now."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from baton_core.access import bare_key
from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_core.text_files import read_bytes
from baton_gateway.errors import ForbiddenError, UnauthorizedError
from baton_gateway.tenant import ANONYMOUS, Tenant, id_of
from baton_gateway.tenants.keys_file import parse_keys

log = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0


class Keys:
    def __init__(self, settings: Settings) -> None:
        self.are_required = bool(settings.api_key or settings.api_keys_file)
        self._settings = settings
        self._from_flags = self._read_flags()
        self._tenants = self._from_flags
        self._content = b""
        if path := settings.api_keys_file:
            self._load(read_bytes(path), path)

    def identify(self, presented: Iterable[str | bytes]) -> Tenant | None:
        """None if a key is required, and none of the values is one."""
        found = (self._tenants.get(id_of(bare_key(value))) for value in presented)
        return next(filter(None, found), None if self.are_required else ANONYMOUS)

    def may_control(self, tenant: Tenant) -> bool:
        """With no keys at all, the controls are open, as the rest is."""
        return tenant.is_admin or not (self.are_required or self._settings.admin_api_key)

    def check_admin(self, tenant: Tenant) -> None:
        if self.may_control(tenant):
            return
        if not self._settings.admin_api_key:
            raise ForbiddenError("This control needs --admin-api-key, which this server lacks.")
        refusal = UnauthorizedError if tenant is ANONYMOUS else ForbiddenError
        raise refusal("This control needs the admin key.")

    async def follow_file(self, path: Path) -> NoReturn:
        """Its content is compared, since a mounted Secret changes by a swap of links."""
        last_problem = ""
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                if await asyncio.to_thread(self._reload, path):
                    log.info("read %d key(s) from %s", self._count_in_file(), path)
                last_problem = ""
            except StartupError as error:
                if str(error) != last_problem:
                    log.warning("the keys stay as they were: %s", error)
                last_problem = str(error)

    def _count_in_file(self) -> int:
        return len(self._tenants) - len(self._from_flags)

    def _reload(self, path: Path) -> bool:
        content = read_bytes(path)
        if has_changed := content != self._content:
            self._load(content, path)
        return has_changed

    def _load(self, content: bytes, path: Path) -> None:
        settings = self._settings
        tenants = dict(self._from_flags)
        for entry in parse_keys(content, path):
            tenant_id = id_of(entry.key.encode())
            if entry.key in (*settings.admin_keys, settings.mesh_secret):
                raise StartupError(f"{path}: {entry.name!r} has the admin key or the mesh's secret")
            tenants[tenant_id] = Tenant(
                entry.name,
                tenant_id,
                entry.weight,
                settings.priority_sign * entry.max_priority,
                entry.max_concurrent_requests,
                entry.tokens_per_minute,
                shares_cache=settings.share_prefix_cache,
            )
        self._tenants = tenants
        self._content = content

    def _read_flags(self) -> dict[str, Tenant]:
        """One of several keys cannot raise its priority above the others' requests."""
        settings = self._settings
        is_alone = len(settings.api_keys) == 1 and settings.api_keys_file is None
        ordinary = Tenant(
            "", max_level=None if is_alone else 0, shares_cache=settings.share_prefix_cache
        )
        admin = replace(ordinary, name="admin", max_level=None, is_admin=True)
        tenants = dict.fromkeys(settings.admin_keys, admin) | {
            key: replace(ordinary, name=f"key-{number}")
            for number, key in enumerate(settings.api_keys, 1)
        }
        by_id = {id_of(key.encode()): tenant for key, tenant in tenants.items()}
        return {tenant_id: replace(tenant, id=tenant_id) for tenant_id, tenant in by_id.items()}
