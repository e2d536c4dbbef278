"""A model and the settings that it runs under: all that can be known before a weight is read."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from baton_core.errors import StartupError
from baton_core.layout import Layout, Role
from baton_core.settings import DEFAULT_CHUNK_SIZE, Settings
from baton_engine.balance.placement import ExpertSlots, place_experts
from baton_engine.cache.groups import CacheGroup
from baton_engine.config.activations import step_bytes
from baton_engine.distributed.devices import CPU
from baton_engine.distributed.topology import Group, Topology
from baton_engine.models.config import DecoderConfig
from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.models.experts import ExpertExchange, ExpertOptions
from baton_engine.models.registry import family_of, read_config
from baton_engine.speculation import Proposer, proposer_for
from baton_engine.step.graphs import graph_sizes
from baton_engine.weights.digest import Digest
from baton_engine.weights.loader import Inventory, Loader
from baton_engine.weights.quantising.cache import VERSION, QuantisedCache, default_folder
from baton_engine.weights.quantising.loader import QuantisingLoader
from baton_engine.weights.sources import Checkpoint, PublishedLayout, Source
from baton_engine.weights.unread import check_unread
from baton_kernels import Ops

# Raise it when the bytes of a page change their meaning. Version 1: rotated keys keep the order of
# the checkpoint's own RoPE, FP8 scales are powers of two, and index keys have no Hadamard rotation.
_PAGE_FORMAT = 1


@dataclass(frozen=True)
class Fingerprint:
    """All that two workers must share for a page to mean the same to both."""

    entries: dict[str, str]
    weights_digest: str  # apart, since release 0.1.0 refuses a peer with an entry that it lacks


@dataclass(frozen=True)
class EngineConfig:
    settings: Settings
    role: Role
    layout: Layout
    model: DecoderConfig
    device: torch.device
    chunk_size: int  # the most prompt tokens in a replica's step
    expert_slots: ExpertSlots
    all_reduces: bool  # whether the collectives are the fast ones, and not the exact ones
    graph_batch_sizes: tuple[int, ...]  # the decode steps that run padded, as CUDA graphs
    warms_up: bool  # whether made-up steps compile the kernels before the worker is ready
    overlaps: bool  # whether a step is planned and launched while the one before runs

    @classmethod
    def read(cls, folder: Path, settings: Settings, role: Role, device: torch.device = CPU) -> Self:
        """Raises `StartupError` for any flag that this model cannot honour."""
        model = read_config(folder)
        layout = settings.layout(role)
        model.check_layout(layout)
        _check_flags(settings, model)
        decodes_on_gpu = role == "decode" and device.type == "cuda"
        graphs = decodes_on_gpu and not settings.disable_cuda_graph
        overlaps = decodes_on_gpu and not proposer_for(settings).runs_on_host
        return cls(
            settings,
            role,
            layout,
            model,
            device,
            chunk_size=_chunk_size(settings, layout),
            expert_slots=place_experts(settings, model, layout, role),
            all_reduces=_all_reduces(settings, device),
            graph_batch_sizes=(
                graph_sizes(settings, _max_running(settings, layout)) if graphs else ()
            ),
            warms_up=device.type == "cuda",
            overlaps=overlaps and not settings.disable_overlap_schedule,
        )

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.settings)

    @property
    def context_limit(self) -> int:
        return self.settings.context_length or self.model.context_limit

    @property
    def positions(self) -> int:
        """Drafts and padding reach a little past the longest request."""
        return self.context_limit + self.settings.draft_length

    @property
    def proposer(self) -> type[Proposer]:
        return proposer_for(self.settings)

    @property
    def activation_bytes(self) -> int:
        """The most that a step allocates on a GPU, beside the weights and the KV cache."""
        return step_bytes(self.model, self.layout, self.dtype, self.largest_step, self.logit_rows)

    @property
    def logit_rows(self) -> int:
        """The most in a replica's step. Prefill never samples."""
        return self.max_running * (self.settings.draft_length + 1) if self.role == "decode" else 0

    @property
    def largest_step(self) -> int:
        """The most tokens in a replica's step: a chunk, and every running request's drafts."""
        return min(self.chunk_size, self.context_limit * self.max_running) + self.logit_rows

    @property
    def step_tokens(self) -> int:
        """The most positions that a request may be writing, with the step before still running."""
        return self.chunk_size + 3 * (self.settings.draft_length + 1)

    @property
    def draft_steps(self) -> int:
        """How many drafts the device makes for each request in a step."""
        return self.settings.draft_length if self.settings.uses_draft_layer else 0

    @property
    def max_running(self) -> int:
        return _max_running(self.settings, self.layout)

    def pages_held(self, tokens: int, groups: Iterable[CacheGroup]) -> int:
        """How many pages a KV cache must have for one request of that length."""
        page_size = self.settings.page_size
        tokens += self.draft_steps
        uncompressed = [replace(group, tokens_per_entry=1) for group in groups]
        return max(group.pages_held(tokens, self.step_tokens, page_size) for group in uncompressed)

    def context_length(self, pages: int, groups: Iterable[CacheGroup]) -> int:
        """The longest request that the model allows and a KV cache of that many pages holds."""
        if self.pages_held(self.context_limit, groups) <= pages:
            return self.context_limit
        return pages * self.settings.page_size - self.draft_steps

    def topology(self, rank: int, connect: Callable[[range], Group] | None = None) -> Topology:
        """`connect` joins this rank to the given ranks; without it, the groups are unconnected."""
        nodes = min(self.settings.nnodes, self.layout.ranks)
        return Topology.build(self.layout, rank, connect, nodes=nodes, all_reduces=self.all_reduces)

    def published_layout(self) -> PublishedLayout:
        unquantised = family_of(self.model).unquantised
        return PublishedLayout(self.model.stored_dtype, self.model.scheme, unquantised)

    def load(
        self,
        source: Source,
        ops: Ops,
        topology: Topology,
        on_load: Callable[[int], object],
        on_read: Callable[[str], object] = lambda name: None,
        exchange: type[ExpertExchange] = ExpertExchange,
    ) -> Decoder:
        cache = QuantisedCache(self.settings.quantization_cache_dir or default_folder())
        load = replace(self._loader(source, ops, topology, cache), on_load=on_load, on_read=on_read)
        return self._build(load, self.positions, exchange)

    def inventory(self, outline: Source, ops: Ops, rank: int = 0) -> Inventory:
        """What a rank would hold, found by building its model from meta tensors."""
        load = self._loader(outline, ops, self.topology(rank), cache=None)
        self._build(load, 0, ExpertExchange)
        return load.inventory

    def check(self, checkpoint: Checkpoint) -> list[str]:
        """Raises `StartupError` unless the stored tensors are this model's. Returns warnings."""
        unsharded = replace(self, layout=Layout(1))
        whole = unsharded.inventory(checkpoint.outline(), Ops(self.dtype))
        ignored = family_of(self.model).ignored
        used = whole.tensors | whole.copies
        used.update(name for name in checkpoint.files if name.startswith(ignored))
        return check_unread(checkpoint.files, used, self.model.scheme.unneeded_tensors)

    def fingerprint(self, digest: Digest) -> Fingerprint:
        return Fingerprint({"checkpoint": digest.sampled, **self.page_meaning()}, digest.whole)

    def page_meaning(self) -> dict[str, str]:
        """Workers of two releases compare this in an upgrade, so its text must not change."""
        config = self.model.model_dump(exclude={"dtype"})
        entries = {
            "page size": str(self.settings.page_size),
            "page format": str(_PAGE_FORMAT),
            "dtype": str(self.dtype).removeprefix("torch."),
            "cache dtype": self.settings.kv_cache_dtype,
            "draft layer": "on" if self.settings.uses_draft_layer else "off",
        }
        if self.settings.quantization:
            entries["quantization"] = f"{self.settings.quantization}, version {VERSION}"
        return entries | {f"config {name}": str(value) for name, value in config.items()}

    def _loader(
        self, source: Source, ops: Ops, topology: Topology, cache: QuantisedCache | None
    ) -> Loader:
        if quantization := self.settings.quantization:
            return QuantisingLoader(source, ops, topology, quantization=quantization, cache=cache)
        return Loader(source, ops, topology)

    def _build(self, load: Loader, positions: int, exchange: type[ExpertExchange]) -> Decoder:
        options = BuildOptions(
            positions=positions,
            experts=ExpertOptions(self.expert_slots, self.settings.counts_experts, exchange),
            fp8_cache=self.settings.kv_cache_dtype == "fp8_e4m3",
            draft_layer=self.settings.uses_draft_layer,
        )
        load = replace(load, scheme=self.model.scheme)
        return family_of(self.model).build(load, self.model, options)


def dtype_of(settings: Settings) -> torch.dtype:
    return torch.float32 if settings.dtype == "float32" else torch.bfloat16


def _check_flags(settings: Settings, model: DecoderConfig) -> None:
    family = family_of(model)
    if settings.kv_cache_dtype != "auto" and not family.has_fp8_kv_cache:
        raise StartupError(
            f"--kv-cache-dtype fp8_e4m3 needs a latent (MLA) KV cache, which {family.architecture} "
            "lacks"
        )
    if settings.uses_draft_layer and not model.draft_layers:
        instead = f", since it drafts with {model.other_drafter}" if model.other_drafter else ""
        raise StartupError(
            f"--speculative-algorithm {settings.speculative_algorithm} needs an MTP layer, "
            f"which this model lacks{instead}; NGRAM works with any model"
        )
    if (settings.context_length or 0) > model.context_limit:
        raise StartupError(
            f"--context-length {settings.context_length} is above the model's limit of "
            f"{model.context_limit}{model.rope_parameters.limit_note}"
        )


def _all_reduces(settings: Settings, device: torch.device) -> bool:
    if settings.collectives == "auto":
        return device.type == "cuda" and not settings.deterministic
    return settings.collectives == "fast"


def _chunk_size(settings: Settings, layout: Layout) -> int:
    size = settings.chunked_prefill_size
    if size is None:
        return DEFAULT_CHUNK_SIZE
    return max(size // layout.dp_size, 1) if size > 0 else sys.maxsize


def _max_running(settings: Settings, layout: Layout) -> int:
    """In one replica."""
    return -(-settings.max_running_requests // layout.dp_size)
