"""A loader whose matrices come out as integers."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from baton_core.errors import StartupError
from baton_core.settings import Quantization
from baton_engine.weights.formats import Weight
from baton_engine.weights.formats.grouped import GroupedEncoding
from baton_engine.weights.loader import Loader
from baton_engine.weights.quantising.cache import QuantisedCache
from baton_engine.weights.quantising.recipes import Recipe, recipe_for
from baton_engine.weights.quantising.rounding import SCALE_DTYPE, quantise
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Grouped
from baton_kernels.grouped import BITS

# Values rounded at a time: what a core's own cache holds, or what repays a GPU's launches.
_CPU_VALUES = 1 << 16
_GPU_VALUES = 1 << 25
_MOST_THREADS = 8  # more would only queue for the GIL


@dataclass(frozen=True)
class QuantisingLoader(Loader):
    quantization: Quantization = field(kw_only=True)
    cache: QuantisedCache | None = field(kw_only=True)  # None if only the sizes are wanted

    def stack(self, names: list[str], shape: tuple[int, ...], rows: range | None = None) -> Weight:
        recipe = recipe_for(self.quantization, self.prefix + names[0])
        if recipe is None:
            return super().stack(names, shape, rows)
        rows = range(shape[0]) if rows is None else rows
        if self.cache is None or not isinstance(self.source, Checkpoint):
            self._check_is_float(super().stack(names, shape, rows), names[0])
            return _weight(
                _empty((len(names), len(rows), *shape[1:]), recipe, "meta"), shape, recipe
            )
        wholes = [self._whole(self.cache, self.source, name, shape, recipe) for name in names]
        parts = {
            part: torch.stack([whole[part][rows.start : rows.stop] for whole in wholes])
            for part in wholes[0]
        }
        return _weight(parts, shape, recipe)

    def _whole(
        self,
        cache: QuantisedCache,
        source: Checkpoint,
        name: str,
        shape: tuple[int, ...],
        recipe: Recipe,
    ) -> dict[str, Tensor]:
        """All the rows, so that one file serves every layout."""
        stored: list[str] = []
        outline = replace(self, source=source.outline(), on_read=stored.append)
        Loader.stack(outline, [name], shape)
        key = " ".join([*map(str, recipe), *map(source.hashes.of, stored)])
        for each in stored:
            self.on_read(each)
        parts = cache.get(key)
        if parts is None:
            parts = self._quantise(super().stack([name], shape), shape, recipe)
            cache.put(key, parts)
        return parts

    def _quantise(
        self, weight: Weight, shape: tuple[int, ...], recipe: Recipe
    ) -> dict[str, Tensor]:
        rows = weight.map(lambda part: part.flatten(0, -2))
        parts = _empty(shape, recipe, "cpu")
        values = _CPU_VALUES if self.ops.device.type == "cpu" else _GPU_VALUES
        step = max(values // shape[-1], 1)
        slices = [slice(first, first + step) for first in range(0, len(rows.parts[0]), step)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            list(pool.map(partial(self._fill, parts, rows, recipe), slices))
        return parts

    @torch.inference_mode()  # `parts` may have been made in it, and each thread has its own mode
    def _fill(self, parts: dict[str, Tensor], rows: Weight, recipe: Recipe, some: slice) -> None:
        own = rows.map(lambda part: part[some].to(self.ops.device))
        values = own.encoding.dequantise(own, torch.float32)
        rounded = quantise(values, *recipe)
        for name, part in parts.items():
            part.flatten(0, -2)[some] = getattr(rounded, name)

    def _check_is_float(self, weight: Weight, name: str) -> None:
        if isinstance(weight.encoding, GroupedEncoding):
            raise StartupError(
                f"--quantization {self.quantization} needs a checkpoint in bf16 or FP8, but "
                f"{self.prefix}{name} is {weight.encoding.code} already; leave the flag out"
            )


def _empty(shape: tuple[int, ...], recipe: Recipe, device: str) -> dict[str, Tensor]:
    """The tensors of a `Grouped`, by the names of its fields."""
    *rows, inputs = shape
    groups = -(-inputs // recipe.group)
    sizes = {"codes": (-(-inputs * BITS[recipe.code] // 8), torch.uint8)}
    sizes["scales"] = groups, SCALE_DTYPE
    if recipe.code == "int4":
        sizes["zeros"] = groups, torch.uint8
    return {
        name: torch.empty(*rows, width, dtype=dtype, device=device)
        for name, (width, dtype) in sizes.items()
    }


def _weight(parts: dict[str, Tensor], shape: tuple[int, ...], recipe: Recipe) -> Weight:
    return GroupedEncoding.weight_of(Grouped(recipe.code, shape[-1], recipe.group, **parts))
