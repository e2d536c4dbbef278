"""Every setting, validated once and frozen. Each is a flag and a `BATON_*` variable."""

from baton_core.settings.access import AccessSettings
from baton_core.settings.combined import Settings
from baton_core.settings.engine import DEFAULT_CHUNK_SIZE
from baton_core.settings.experts import TRIVIAL_PLACEMENT
from baton_core.settings.fields import flag
from baton_core.settings.mesh import GATEWAY_PORT, MeshSettings
from baton_core.settings.model import Quantization
from baton_core.settings.replies import RequestDefaults

__all__ = [
    "DEFAULT_CHUNK_SIZE",
    "GATEWAY_PORT",
    "TRIVIAL_PLACEMENT",
    "AccessSettings",
    "MeshSettings",
    "Quantization",
    "RequestDefaults",
    "Settings",
    "flag",
]
