"""Tries each tile's neighbours on the workloads that use it, and writes the winners as data.

Copy gpu-tiles.json over kernels/baton_kernels/gpu/tiles.json to keep them. Another sweep then goes
on from there.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import geometric_mean

import torch

from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.benchmark import seconds_of
from baton_kernels.gpu.compilation import Binary, Compiler, workload_launches
from baton_kernels.gpu.target import Target
from baton_kernels.gpu.tiles import Tile, Work, tiles_file_with
from baton_kernels.gpu.variants import Variant
from baton_kernels.selfcheck import distance, results_of
from baton_kernels.workloads import TOY, Sizes, workloads
from tools.gpu_check.paths import TUNED_TILES
from tools.gpu_check.stages import seconds_left

_LEAST_GAIN = 1.03  # anything less is noise
_TOLERANCE = 0.02  # another tile only sums in another order


@dataclass
class Candidate:
    work: Work
    tile: Tile
    variants: dict[str, list[Variant]]  # of each workload that it changes
    speedups: dict[str, float] = field(default_factory=dict)
    objection: str | None = None

    @property
    def speedup(self) -> float:
        return geometric_mean(self.speedups.values())

    @property
    def is_sound(self) -> bool:
        return self.objection is None and self.speedups.keys() == self.variants.keys()


def neighbours(tile: Tile) -> Iterator[Tile]:
    for size in "rows", "columns":
        for value in getattr(tile, size) // 2, getattr(tile, size) * 2:
            if 16 <= value <= 256:
                yield tile._replace(**{size: value})
    yield tile._replace(warps=4 if tile.warps == 8 else 8)
    for stages in tile.stages - 1, tile.stages + 1:
        if stages >= 2:
            yield tile._replace(stages=stages)


def candidates_for(target: Target, sizes: Sizes, works: Sequence[Work]) -> Iterator[Candidate]:
    current = workload_launches(target, sizes)
    for work in works:
        for tile in neighbours(target.tiles[work]):
            launches = workload_launches(replace(target, trial_tiles={work: tile}), sizes)
            if changed := {name: new for name, new in launches.items() if new != current[name]}:
                yield Candidate(work, tile, changed)


def compile_all(candidates: list[Candidate], arch: int, seconds: float) -> None:
    with Compiler() as compiler:
        futures = [
            compiler.submit(chain(*candidate.variants.values()), arch) for candidate in candidates
        ]
        wait([future for own in futures for future in own], timeout=min(seconds, 3600))
        for candidate, own in zip(candidates, futures, strict=True):
            candidate.objection = next(filter(None, map(_objection_to, own)), None)


def _objection_to(future: Future[Binary]) -> str | None:
    if not future.done():
        return "there was no time to compile it"
    if future.exception():
        return "it does not compile"
    if excesses := future.result().excesses:
        return f"it {excesses[0]}"
    return "it spills registers" if future.result().spill_bytes else None


def time_all(candidates: list[Candidate], ops: TritonOps, sizes: Sizes) -> None:
    target = ops.target
    for workload in workloads(ops, sizes):
        rivals = [c for c in candidates if workload.name in c.variants and not c.objection]
        if not rivals or seconds_left() < 20:
            continue
        expected = results_of(workload)
        seconds = seconds_of(workload.run, ops.device)
        for rival in rivals:
            ops.target = replace(target, trial_tiles={rival.work: rival.tile})
            if distance(results_of(workload), expected) < _TOLERANCE:
                rival.speedups[workload.name] = seconds / seconds_of(workload.run, ops.device)
            else:
                rival.objection = f"its result is wrong in {workload.name}"
        ops.target = target


def winners(candidates: list[Candidate]) -> dict[Work, Tile]:
    by_work = defaultdict(list)
    for candidate in candidates:
        if candidate.is_sound and candidate.speedup >= _LEAST_GAIN:
            by_work[candidate.work].append(candidate)
    return {work: max(own, key=lambda each: each.speedup).tile for work, own in by_work.items()}


def sweep(ops: TritonOps, sizes: Sizes, works: Sequence[Work]) -> list[Candidate]:
    candidates = list(candidates_for(ops.target, sizes, works))
    compile_all(candidates, ops.target.arch, seconds=seconds_left() * 0.6)
    time_all(candidates, ops, sizes)
    return candidates


def main(device: torch.device) -> None:
    ops = TritonOps(torch.bfloat16, device)
    on_gpu = device.type == "cuda"
    works: list[Work] = list(ops.target.tiles) if on_gpu else ["indexer"]
    candidates = sweep(ops, Sizes() if on_gpu else TOY, works)
    best = winners(candidates)
    print("\nTiles, as rows, columns, warps and stages, and their speed beside the present one's:")
    for each in candidates:
        change = f"{each.work}: {tuple(ops.target.tiles[each.work])} → {tuple(each.tile)}"
        verdict = f"{each.speedup:.2f}×" if each.is_sound else each.objection or "no time to try it"
        print(f"{change:75} {verdict}{', the winner' * (best.get(each.work) == each.tile)}")
    if not any(each.is_sound for each in candidates):
        sys.exit("no tile could be tried")
    if on_gpu:  # the interpreter's times say nothing
        TUNED_TILES.write_text(tiles_file_with(ops.target.arch, best), encoding="utf-8")
        print(f"{TUNED_TILES.name} has the {len(best)} winner(s)")


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
