"""What the host does before each decode step: plan, encode, decode, and build the step's inputs."""

import random
import statistics
import time
from itertools import cycle

import torch
from msgspec import msgpack

from baton_core.generation import GenerationRequest, Sampling
from baton_core.layout import Layout
from baton_engine.cache.description import Buffer
from baton_engine.cache.groups import FULL, pages_for
from baton_engine.cache.storage import KVCache
from baton_engine.connector.connector import KVConnector
from baton_engine.distributed.topology import Topology
from baton_engine.models.batch import BatchSize
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.plan import SegmentOutput, StepPlan
from baton_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from baton_engine.scheduling.sequence import Generation
from baton_engine.scheduling.stats import SchedulerStats
from baton_engine.step.inputs import StepInputs, StepShape
from baton_engine.step.requests import RequestTable
from baton_kernels import Ops
from tools.bench.workloads import report

_PAGE_SIZE = 16
_DRAFTS = 3
_VOCAB_SIZE = 129_280
_OUTPUT_TOKENS = 1024
_STEPS = 200


class SteadyBatch:
    """Requests that decode with drafts and penalties, on a rank that runs no model."""

    def __init__(self, requests: int, context: int) -> None:
        self.seconds = 0.0  # of the latest step, without its made-up outputs
        self._rng = random.Random(0)
        positions = context + _OUTPUT_TOKENS + _DRAFTS
        pages = requests * (pages_for(positions, _PAGE_SIZE) + 1)
        kv = KVCacheManager({FULL: pages}, _PAGE_SIZE, context)
        config = SchedulerConfig(context, requests, prefix_cache=False, draft_steps=_DRAFTS)
        self._scheduler = Scheduler(kv, config, SchedulerStats())
        self._connector = KVConnector([self._scheduler], Layout(), [1], 0, lambda: None)
        shard = {Buffer("", "keys", 1, 1, torch.float32): range(1)}
        cache = KVCache(shard, pages, _PAGE_SIZE, Ops(torch.float32))
        self._table = RequestTable(cache, Topology.build(Layout(), 0), requests, positions, _DRAFTS)
        self._decoder = msgpack.Decoder(StepPlan)

        prompt = self._tokens(context)
        sampling = Sampling(frequency_penalty=0.1)
        for _ in range(requests):
            self._scheduler.enqueue(
                Generation(GenerationRequest("", prompt, _OUTPUT_TOKENS, sampling))
            )
        while self._scheduler.waiting or self.step().replicas[0].sample_specs:
            self.step()

    def step(self) -> StepPlan:
        started = time.perf_counter()
        batch = self._scheduler.schedule()
        plan = StepPlan([batch.plan])
        plan.overlaps = plan.computes
        self._connector.add_to(plan, [batch])
        self._build_inputs(self._decoder.decode(msgpack.encode(plan)))
        self.seconds = time.perf_counter() - started

        accepted = cycle(self._rng.sample(range(_DRAFTS + 1), _DRAFTS + 1))
        outputs = [
            SegmentOutput(
                self._tokens(1 + min(next(accepted), segment.drafts)), drafts=self._tokens(_DRAFTS)
            )
            for segment in batch.plan.segments
        ]
        self._scheduler.apply(batch, outputs)
        return plan

    def _build_inputs(self, plan: StepPlan) -> None:
        (own,) = plan.replicas
        self._table.update(own)
        shape = StepShape.of(plan, own.segments, has_draft_layer=True)
        inputs = StepInputs.of(own.segments)
        size = BatchSize(shape.tokens, shape.segments, shape.longest)
        batch = self._table.batch(inputs.starts + inputs.offsets, inputs.requests, size)
        self._table.sampling(inputs.logit_requests).at(batch.positions[inputs.logit_rows])

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(_VOCAB_SIZE), k=count)


def planning() -> None:
    batches = {context: SteadyBatch(256, context) for context in (2048, 32_768)}
    seconds: dict[int, list[float]] = {context: [] for context in batches}
    sizes = dict.fromkeys(batches, 0)
    for _ in range(_STEPS):  # in turns, so that a drift in the machine's speed spoils no ratio
        for context, batch in batches.items():
            sizes[context] = max(sizes[context], len(msgpack.encode(batch.step())))
            seconds[context].append(batch.seconds)
    for context in batches:
        median = statistics.median(seconds[context])
        figure = f"{median * 1e3:.2f} ms, and at most {sizes[context]:,} bytes"
        report(f"the host's part of a step, for 256 requests of {context:,} tokens", figure)


if __name__ == "__main__":
    torch.set_num_threads(1)
    planning()
