"""What a rank keeps of each running request on its device, so that no plan has to repeat it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton_core.generation import Sampling
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import upload_array
from baton_engine.distributed.topology import Topology
from baton_engine.models.batch import Batch, BatchSize
from baton_engine.scheduling.plan import PageUpdate, ReplicaPlan
from baton_kernels import SamplingRows

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_ALL_BITS = 2**64 - 1


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Every tensor has an entry for each request, or for each row of logits."""

    # Temperature, top-k, top-p and min-p: [4, entries], so that one launch gathers them all.
    rules: Tensor  # the bits of int32 for top-k, and of float32 for the others
    seeds: Tensor

    @classmethod
    def of(cls, samplings: list[Sampling], device: torch.device) -> Self:
        rules = [
            np.array([each.temperature for each in samplings], np.float32).view(np.int32),
            np.array([each.top_k for each in samplings], np.int32),
            np.array([each.top_p for each in samplings], np.float32).view(np.int32),
            np.array([each.min_p for each in samplings], np.float32).view(np.int32),
        ]
        seeds = [_signed(_mix(each.seed)) for each in samplings]
        return cls(upload_array(rules, np.int32, device), upload_array(seeds, np.int64, device))

    def at(self, positions: Tensor) -> SamplingRows:
        """How to sample the tokens at `positions`. The noise depends on the seed and that alone."""
        noise_keys = self.seeds.add(positions, alpha=_signed(_GOLDEN_GAMMA))
        temperature, top_k, top_p, min_p = self.rules.view(torch.float32).unbind()
        return SamplingRows(temperature, top_k.view(torch.int32), top_p, min_p, noise_keys)


class RequestTable:
    """A row for each request that may run at once, and a spare row for the padding of a step.

    Its tensors never move, so a CUDA graph may read them. Changes are queued behind the steps that
    are already on the device.
    """

    def __init__(
        self, cache: KVCache, topology: Topology, requests: int, positions: int, draft_steps: int
    ) -> None:
        self.cache = cache
        self.topology = topology
        self.spare_row = requests
        self._device = device = cache.ops.device
        rows = requests + 1
        # Beyond its pages, a row keeps those of earlier requests, which none of its tokens sees.
        self.page_tables = {
            group: torch.full(
                (rows, group.pages_for(positions, cache.page_size)),
                cache.spare_page(group),
                dtype=torch.int32,
                device=device,
            )
            for group in cache.groups
        }
        # What each request's latest step leaves for its next: a position, the token that was
        # sampled there, and the drafts after it.
        self.carry = torch.zeros(rows, 2 + draft_steps, dtype=torch.int32, device=device)
        self._sampling = SamplingParams.of([Sampling(temperature=0)] * rows, device)

    def update(self, plan: ReplicaPlan) -> None:
        if plan.page_updates:
            for index, table in enumerate(self.page_tables.values()):
                self._write_pages(
                    table, [each for each in plan.page_updates if each.group == index]
                )
        if plan.sample_specs:
            rows = upload_array(
                [spec.request_row for spec in plan.sample_specs], np.int64, self._device
            )
            new = SamplingParams.of([spec.sampling for spec in plan.sample_specs], self._device)
            self._sampling.rules[:, rows] = new.rules
            self._sampling.seeds[rows] = new.seeds

    def sampling(self, requests: Tensor) -> SamplingParams:
        rules = self._sampling.rules.index_select(1, requests)
        return SamplingParams(rules, self._sampling.seeds.index_select(0, requests))

    def batch(self, positions: Tensor, requests: Tensor, size: BatchSize) -> Batch:
        return Batch.of(positions, requests, size, self.page_tables, self.cache, self.topology)

    def _write_pages(self, table: Tensor, updates: list[PageUpdate]) -> None:
        places: list[int] = []
        pages: list[int] = []
        width = table.shape[1]
        for update in updates:
            first = update.request_row * width + update.first
            places += range(first, first + len(update.pages))
            pages += update.pages
        index = upload_array(places, np.int64, self._device)
        table.view(-1)[index] = upload_array(pages, np.int32, self._device)


def _mix(seed: int) -> int:
    """SplitMix64's first output, so that neighbouring seeds share no noise."""
    x = (seed + _GOLDEN_GAMMA) & _ALL_BITS
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _ALL_BITS
    return x ^ x >> 31


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
