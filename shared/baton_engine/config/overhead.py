"""What a rank needs of its GPU beside the weights and the KV cache."""

from dataclasses import astuple, dataclass
from typing import Self

import torch

from baton_engine.cache.description import KVShard, page_bytes, split_by_group, token_bytes
from baton_engine.config.activations import step_bytes
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Group
from baton_engine.handoff.limits import transfer_buffer_bytes
from baton_engine.step.graphs import paddings
from baton_engine.tiers.limits import staging_bytes

_MIB = 2**20
# These are others' measurements, rounded up. docs/deploying.md gives their sources.
_CONTEXT_BYTES = 1536 * _MIB  # with room for loaded kernels, cuBLAS and the RoPE table
_COMMUNICATOR_BYTES = 1024 * _MIB
_ALL_TO_ALL_PEER_BYTES = 480 * _MIB  # 32 channels to each peer on NVLink
_NETWORK_BYTES = 512 * _MIB  # one buffer for all peers on other nodes
_PAIR_BYTES = 128 * _MIB  # a hand-off's communicator has 8 channels
_NVLINK_PEERS = 7


@dataclass(frozen=True)
class Overhead:
    """In bytes."""

    activations: int = 0
    graphs: int = 0
    transfer_buffers: int = 0
    runtime: int = 0  # the CUDA context, NCCL's communicators, and the tables of running requests

    @classmethod
    def of(cls, config: EngineConfig, cache: KVShard, *, shares_gpu: bool) -> Self:
        runtime = _CONTEXT_BYTES + _collective_bytes(config) + _request_table_bytes(config, cache)
        runtime += config.positions * config.model.extra_rope_values * torch.float32.itemsize
        if not shares_gpu and config.settings.kv_transfer != "host":
            runtime += _link_bytes(config)
        buffers = _transfer_buffer_bytes(config, cache) + _tier_buffer_bytes(config, cache)
        return cls(
            activations=config.activation_bytes,
            graphs=_graph_bytes(config),
            transfer_buffers=buffers,
            runtime=runtime,
        )

    @property
    def total(self) -> int:
        return sum(astuple(self))


def _graph_bytes(config: EngineConfig) -> int:
    """The graphs share a pool that eager steps cannot use, and each keeps its outputs."""
    if not config.graph_batch_sizes:
        return 0
    model = config.model
    width = config.settings.draft_length + 1
    shapes = paddings(config.graph_batch_sizes, width, config.chunk_size, spare_row=0)
    logit_rows = shapes[-1].samples * width
    pool = step_bytes(model, config.layout, config.dtype, shapes[-1].rows * width, logit_rows)
    logits = logit_rows * model.vocab_size * torch.float32.itemsize  # which all the graphs share
    states = sum(shape.rows for shape in shapes) * width * model.state_size * config.dtype.itemsize
    return pool + logits + states


def _transfer_buffer_bytes(config: EngineConfig, cache: KVShard) -> int:
    links, _ = _peers(config)
    if not links:
        return 0
    chunk_bytes = min(config.chunk_size, config.context_limit) * token_bytes(cache)
    one_page = page_bytes(cache, config.settings.page_size)
    return transfer_buffer_bytes(config.role, one_page, chunk_bytes, links)


def _tier_buffer_bytes(config: EngineConfig, cache: KVShard) -> int:
    settings = config.settings
    return staging_bytes(page_bytes(cache, settings.page_size)) if settings.has_host_tier else 0


def _collective_bytes(config: EngineConfig) -> int:
    """What NCCL takes for the groups within a worker."""
    nodes = config.settings.nnodes
    local_peers = min(config.layout.ranks // nodes - 1, _NVLINK_PEERS)
    return (
        _communicators(config) * _COMMUNICATOR_BYTES
        + local_peers * _ALL_TO_ALL_PEER_BYTES
        + (_NETWORK_BYTES if nodes > 1 else 0)
    )


def _link_bytes(config: EngineConfig) -> int:
    """What NCCL takes for hand-offs. Each link has a communicator, which may use the network."""
    links, pairs = _peers(config)
    return links * _NETWORK_BYTES + pairs * _PAIR_BYTES


def _communicators(config: EngineConfig) -> int:
    """How many groups a rank joins within its worker."""
    joined = []

    def connect(members: range) -> Group:
        joined.append(members)
        return Group(0, len(members))

    config.topology(0, connect)
    return len(joined)


def _peers(config: EngineConfig) -> tuple[int, int]:
    """The most workers of the other role that a rank exchanges pages with, and the most ranks."""
    settings = config.settings
    if config.role == "decode":
        workers = settings.prefill_workers
        ranks = settings.prefill_tp_size or settings.tp_size
    else:
        workers = settings.decode_workers
        ranks = settings.decode_tp_size or settings.tp_size
    return min(workers, settings.max_pairs), min(workers * ranks, max(settings.max_pairs, ranks))


def _request_table_bytes(config: EngineConfig, cache: KVShard) -> int:
    """Each running request has page tables, and token counts if it has a penalty."""
    page_size = config.settings.page_size
    pages = sum(group.pages_for(config.positions, page_size) for group in split_by_group(cache))
    counts = config.model.vocab_size if config.role == "decode" else 0
    return config.max_running * (pages + counts) * torch.int32.itemsize
