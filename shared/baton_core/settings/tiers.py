"""The KV cache's tiers: host memory, and a folder behind it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from baton_core.settings.fields import Section, flag, setting

GB = 10**9  # as SGLang counts --hicache-size

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class TierSettings(Section):
    enable_hierarchical_cache: bool = setting(
        False, "Keep the prefix cache in host memory too, and restore evicted pages from there."
    )
    hicache_ratio: _Positive = setting(2, "The host tier's tokens, as a multiple of the device's.")
    hicache_size: Annotated[float, Field(ge=0, allow_inf_nan=False)] = setting(
        0,
        "The host tier's GB for each rank, in place of --hicache-ratio. Ranks that hold the same "
        "buffers share one copy, and so take less.",
    )
    hicache_storage_backend: Literal["file"] | None = setting(
        None, "Keep pages in files too, which outlive the worker. This turns the host tier on."
    )
    hicache_storage_dir: Path | None = setting(
        None, "The folder for those files, which workers may share. Default: ~/.cache/baton/kv."
    )
    hicache_storage_size: _Positive = setting(
        32, "The most GB in that folder, for all the workers that share it."
    )

    @model_validator(mode="after")
    def _check_tier_flags(self) -> Self:
        if self.hicache_storage_dir and not self.has_disk_tier:
            raise ValueError("--hicache-storage-dir needs --hicache-storage-backend file")
        return self

    @property
    def has_host_tier(self) -> bool:
        return self.enable_hierarchical_cache or self.has_disk_tier

    @property
    def has_disk_tier(self) -> bool:
        return self.hicache_storage_backend is not None

    @property
    def idle_tier_flags(self) -> dict[str, str]:
        """The settings that size a tier which is off, each with the reason."""
        reasons: dict[str, str] = {}
        if not self.has_host_tier:
            reason = f"it needs {flag('enable_hierarchical_cache')}"
            reasons |= dict.fromkeys(["hicache_ratio", "hicache_size"], reason)
        if not self.has_disk_tier:
            reasons["hicache_storage_size"] = f"it needs {flag('hicache_storage_backend')} file"
        return reasons
