"""Files in memory, through which the CPU workers of one launcher share their packed weights.

They have no name in any folder, so they vanish with the last process, however it ends.
"""

import json
import os
from collections import Counter
from contextlib import suppress

from baton_core.layout import Layout
from baton_core.settings import Settings

_PATHS = "BATON_WEIGHT_FILES"


def offer_weight_files(settings: Settings) -> None:
    """Give this process's future children a file for each rank that several workers have."""
    paths = {}
    with suppress(AttributeError, OSError):  # only Linux has them
        for layout, workers in Counter(map(settings.layout, settings.roles)).items():
            if workers < 2:
                continue
            for rank in range(layout.ranks):
                descriptor = os.memfd_create("baton-weights")
                paths[_key(layout, rank)] = f"/proc/{os.getpid()}/fd/{descriptor}"
    os.environ[_PATHS] = json.dumps(paths)


def weight_file(layout: Layout, rank: int) -> str | None:
    path: str | None = json.loads(os.environ.get(_PATHS, "{}")).get(_key(layout, rank))
    return path


def _key(layout: Layout, rank: int) -> str:
    return f"{rank} of {layout}"
