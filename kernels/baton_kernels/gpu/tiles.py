"""Tile shapes for the tensor cores. They are data, in tiles.json, so that a sweep can tune them.

The file has a table for each architecture, and may have one for an architecture under one release
of Triton, which overrides it.
"""

import json
from pathlib import Path
from typing import Literal, NamedTuple

import triton

from baton_kernels.stacks import release

TILES_FILE = Path(__file__).with_suffix(".json")

Work = Literal[
    "attention",
    "attention, few rows",
    "float32",  # for parity: IEEE products skip the tensor cores
    "gated product",
    "indexer",
    "latent attention",
    "latent attention, few heads",
    "latent attention, few heads, FP8",
    "product",
    "product, few rows",
    "product, few rows, unquantised",  # Triton 3.6 cannot pipeline this one with 16 rows
    "product, some rows",
    "unpacking gated product",  # these four are for `Grouped` weights
    "unpacking product",
    "unpacking product, few rows",
    "unpacking product, some rows",
]


class Tile(NamedTuple):
    rows: int  # tokens or heads, or both
    columns: int  # outputs or keys
    warps: int
    stages: int  # of the software pipeline; each level of indirection in a load takes one

    @property
    def options(self) -> dict[str, int]:
        """Stages are set on the loop: as a launch option they would not prefetch the scales."""
        return {"num_warps": self.warps, "STAGES": self.stages}


Tiles = dict[Work, Tile]


def tiles_for(arch: int) -> Tiles:
    tables = json.loads(TILES_FILE.read_bytes())
    entries = tables[f"sm_{arch}"] | tables.get(_table_under_this_triton(arch), {})
    return {work: Tile(**entry) for work, entry in entries.items()}


def tiles_file_with(arch: int, tuned: Tiles) -> str:
    """The text of tiles.json, with these tiles for the architecture under the installed Triton."""
    tables = json.loads(TILES_FILE.read_bytes())
    for work, tile in tuned.items():
        tables.setdefault(_table_under_this_triton(arch), {})[work] = tile._asdict()
    blocks = []
    for name, table in sorted(tables.items()):
        lines = [f"    {json.dumps(work)}: {json.dumps(table[work])}" for work in sorted(table)]
        blocks.append(f"  {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def _table_under_this_triton(arch: int) -> str:
    return f"sm_{arch}, Triton {release(triton.__version__)}"
