"""How callers share a mesh."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from baton_core.settings.fields import Section, setting


class TenantSettings(Section):
    api_keys_file: Path | None = setting(
        None, "A YAML file of API keys with their names, weights and limits. Edits apply at once."
    )
    share_prefix_cache: bool = setting(
        False, "Let all keys share the prefix cache, and so learn what the others have sent."
    )
    schedule_low_priority_values_first: bool = setting(
        False, "A lower priority goes first, as in vLLM. Default: a higher one, as in SGLang."
    )
    priority_ageing_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = setting(
        10, "This often, the request that higher priorities have kept waiting longest goes first."
    )

    @property
    def priority_sign(self) -> int:
        """Times a caller's priority, it gives one of which the higher goes first."""
        return -1 if self.schedule_low_priority_values_first else 1
