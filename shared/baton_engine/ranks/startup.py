"""What a rank does between loading its model and being ready for a step."""

import logging

from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Topology
from baton_engine.models.decoder import Decoder
from baton_engine.step.graphs import GraphCapturer, GraphRunner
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
    graphs = [  # largest first, so that the others fit in the memory that it leaves
        GraphRunner(passes, size, drafts + 1, positions, capturer)
        for size in reversed(config.graph_batch_sizes)
    ]
    if graphs and topology.rank == 0:
        overlap = "on" if config.overlaps else "off"
        log.info("captured graphs up to batch %d; overlap is %s", graphs[0].size, overlap)
    return ModelRunner(passes, graphs[::-1], config.model.vocab_size)
