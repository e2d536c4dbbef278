"""The part of a worker's status that is fixed at start-up."""

import sys
from dataclasses import asdict

from baton_engine.config.engine_config import Fingerprint
from baton_engine.ranks.rank import Rank
from baton_engine.scheduling.stats import QUEUE_BOUNDS
from baton_proto.v1.worker_pb2 import WorkerStatus


def describe_worker(leader: Rank, fingerprint: Fingerprint) -> WorkerStatus:
    config = leader.config
    settings = config.settings
    cache = leader.cache
    published = config.model.quantization_config
    # The fast collectives round each rank's term, of split heads and of split experts alike.
    rounds_by_layout = config.all_reduces and config.layout.ranks > 1
    return WorkerStatus(
        **asdict(config.layout),
        context_length=leader.context_length,
        pages_total=sum(cache.pool_sizes.values()) * config.layout.dp_size,
        checkpoint=fingerprint.entries["checkpoint"],
        weights_digest=fingerprint.weights_digest,
        device=config.device.type,
        dtype=fingerprint.entries["dtype"],
        quantization=settings.quantization or (published.quant_method if published else ""),
        kv_cache_dtype=settings.kv_cache_dtype,
        speculation=settings.speculative_algorithm or "",
        page_size=settings.page_size,
        key_lookahead=1 if settings.uses_draft_layer else 0,
        prefix_cache=not settings.disable_radix_cache,
        chunk_size=-1 if config.chunk_size == sys.maxsize else config.chunk_size,
        index_topk=config.model.sparse_topk,
        min_handoff_tokens=settings.min_handoff_tokens,
        max_running=settings.max_running_requests,
        max_queued=settings.max_queued_requests,
        kernels=cache.ops.name,
        batch_invariant=cache.ops.batch_invariant and not rounds_by_layout,
        supports_min_tokens=True,
        supports_caller=True,
        queue_bounds=QUEUE_BOUNDS,
    )
