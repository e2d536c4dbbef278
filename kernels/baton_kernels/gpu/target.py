"""Where kernels run: a GPU, the interpreter, or a recorder that only notes the launches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
import triton

from baton_core.errors import StartupError
from baton_kernels.gpu.tiles import Tile, Tiles, Work, tiles_for

PROCESSORS = {90: 132, 100: 148}  # of each architecture: H100 and H200; B200
_INTERPRETER_PROCESSORS = 8  # few enough to be quick, and enough that small batches are split


@dataclass(frozen=True)
class Target:
    arch: int  # a key of `PROCESSORS`
    processors: int  # streaming multiprocessors
    trial_tiles: Tiles = field(default_factory=dict)  # in place of the file's
    deterministic: bool = False  # if so, nothing that rounds may depend on a token's batch

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            if not triton.knobs.runtime.interpret:
                raise StartupError(f"Triton kernels run on {device} only with TRITON_INTERPRET=1")
            return cls(90, _INTERPRETER_PROCESSORS)
        gpu = torch.cuda.get_device_properties(device)
        if 10 * gpu.major not in PROCESSORS:
            raise StartupError(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; "
                "Baton's kernels need 9.x (Hopper) or 10.x (Blackwell)"
            )
        return cls(10 * gpu.major, gpu.multi_processor_count)

    @cached_property
    def tiles(self) -> Tiles:
        return tiles_for(self.arch) | self.trial_tiles

    def tile(self, work: Work, dtype: torch.dtype) -> Tile:
        return self.tiles["float32" if dtype == torch.float32 else work]

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut each program so as to fill one wave: a power of two."""
        parts = min(self.processors // max(programs, 1), most)
        return 1 << max(parts.bit_length() - 1, 0)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        if all(grid):
            kernel[grid](*args, **constants)


def cdiv(total: int, part: int) -> int:
    return -(-total // part)


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, since every axis of a Triton tensor is one."""
    return 1 << (max(size, least) - 1).bit_length()
