"""Tile shapes for the tensor cores. They fit registers and shared memory; none has been timed."""

from typing import Literal, NamedTuple

Work = Literal[
    "attention",
    "attention, few rows",
    "float32",
    "gated product",
    "indexer",
    "latent attention",
    "latent attention, few heads",
    "latent attention, few heads, FP8",
    "product",
    "product, few rows",
    "product, some rows",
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


# Accumulators live in registers. 64 heads × 512 latents fill half of them, in two warpgroups.
_HOPPER: dict[Work, Tile] = {
    "attention": Tile(128, 64, warps=8, stages=3),
    "attention, few rows": Tile(16, 64, warps=4, stages=3),
    "float32": Tile(32, 32, warps=8, stages=1),  # for parity: IEEE products skip the tensor cores
    "gated product": Tile(128, 64, warps=8, stages=4),
    "indexer": Tile(128, 128, warps=8, stages=5),
    "latent attention": Tile(64, 64, warps=8, stages=4),
    "latent attention, few heads": Tile(16, 64, warps=4, stages=4),
    "latent attention, few heads, FP8": Tile(16, 32, warps=8, stages=4),
    "product": Tile(128, 128, warps=8, stages=4),
    "product, few rows": Tile(16, 64, warps=4, stages=5),
    "product, some rows": Tile(64, 64, warps=4, stages=4),
}

# Accumulators live in tensor memory, 128 lanes by 512 columns.
_BLACKWELL: dict[Work, Tile] = _HOPPER | {
    "latent attention": Tile(64, 32, warps=8, stages=4),  # its pipeline keeps a third tile of keys
    "latent attention, few heads": Tile(16, 64, warps=8, stages=4),
    "product, few rows": Tile(16, 128, warps=8, stages=5),
    "product, some rows": Tile(64, 64, warps=8, stages=4),
}

TILES = {90: _HOPPER, 100: _BLACKWELL}
