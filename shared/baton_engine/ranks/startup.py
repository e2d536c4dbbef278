"""What a rank does between loading its model and being ready for a step."""

import logging

import torch

from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Topology
from baton_engine.models.decoder import Decoder
from baton_engine.ranks.warmup import warm_up
from baton_engine.step.graphs import GraphCapturer, GraphRunner, paddings
from baton_engine.step.passes import Passes
from baton_engine.step.requests import RequestTable
from baton_engine.step.runner import ModelRunner

log = logging.getLogger(__name__)


def start_runner(
    config: EngineConfig,
    topology: Topology,
    model: Decoder,
    cache: KVCache,
    capturer: GraphCapturer,
) -> ModelRunner:
    drafts = config.settings.draft_length
    positions = config.context_length(cache.pages, cache.groups) + drafts
    requests = RequestTable(cache, topology, config.max_running, positions, config.draft_steps)
    passes = Passes(model, requests, config.proposer(model, requests, drafts))
    graphs = _capture_graphs(config, passes, positions, capturer)
    if graphs and topology.rank == 0:
        largest = graphs[-1].padding.samples
        overlap = "on" if config.overlaps else "off"
        log.info("captured graphs up to batch %d; overlap is %s", largest, overlap)
    if config.warms_up:
        warm_up(config, topology, model, cache, positions)
    return ModelRunner(passes, graphs, config.model.vocab_size)


def _capture_graphs(
    config: EngineConfig, passes: Passes, positions: int, capturer: GraphCapturer
) -> list[GraphRunner]:
    sizes = config.graph_batch_sizes
    width = config.settings.draft_length + 1
    shape = max(sizes, default=0) * width, config.model.vocab_size
    logits = torch.empty(shape, dtype=torch.float32, device=passes.model.ops.device)
    graphs = [  # largest first, so that the others fit in the memory that it leaves
        GraphRunner(passes, padding, positions, logits, capturer)
        for padding in paddings(sizes, width, config.chunk_size, passes.requests.spare_row)[::-1]
    ]
    return graphs[::-1]
