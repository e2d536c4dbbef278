"""Steps of a stated size, with made-up requests, to rehearse, to time or to warm up with."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice

from baton_core.generation import Sampling
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.scheduling.plan import PageUpdate, ReplicaPlan, SampleSpec, Segment, StepPlan


@dataclass(frozen=True)
class SyntheticStep:
    """The work of one step. Its requests are spread over the replicas, round-robin."""

    decoding: int = 0  # requests, each with a full draft
    prompts: int = 0
    prompt_tokens: int = 0  # in each prompt's chunk
    context: int = 0  # tokens that each request has cached already
    scores_prompts: bool = False  # whether their log-probabilities are wanted

    def __str__(self) -> str:
        parts = []
        if self.decoding:
            parts.append(f"decode {self.decoding}")
        if self.prompts:
            parts.append(f"prefill {self.prompts} × {self.prompt_tokens:,}")
        return " + ".join(parts) + (f" at {self.context:,}" if self.context else "")

    def plans(self, config: EngineConfig, cache: KVCache) -> tuple[StepPlan, StepPlan]:
        """A plan that only sets up the requests' resident state, and the step itself.

        No two requests share a page, unless the KV cache is too small for that.
        """
        step = self.plan(config)
        set_ups = [set_up_for(own.segments, cache, config.draft_steps) for own in step.replicas]
        return StepPlan(set_ups), step

    def plan(self, config: EngineConfig) -> StepPlan:
        replicas = range(config.layout.dp_size)
        return StepPlan([ReplicaPlan(list(self._segments(each, config))) for each in replicas])

    def _segments(self, replica: int, config: EngineConfig) -> Iterator[Segment]:
        drafts = config.settings.draft_length
        choices = random.Random(replica).choices  # real tokens spread over the experts
        vocabulary = range(config.model.vocab_size)
        rows = count()
        alternatives = 1 if self.scores_prompts else None
        for _ in range(replica, self.decoding, config.layout.dp_size):
            tokens = choices(vocabulary, k=1 + drafts)
            yield Segment(next(rows), tokens, self.context, drafts=drafts)
        for _ in range(replica, self.prompts, config.layout.dp_size):
            tokens = choices(vocabulary, k=self.prompt_tokens)
            yield Segment(
                next(rows), tokens, self.context, next_token=0, prompt_logprobs=alternatives
            )


def set_up_for(
    segments: list[Segment], cache: KVCache, lookahead: int = 0, sampling: Sampling | None = None
) -> ReplicaPlan:
    """Gives each segment's request its pages, and its sampling parameters if it samples."""
    plan = ReplicaPlan()
    for index, (group, size) in enumerate(cache.pool_sizes.items()):
        free_pages = cycle(range(size))
        for segment in segments:
            needed = group.pages_for(segment.end + lookahead, cache.page_size)
            pages = list(islice(free_pages, needed))
            plan.page_updates.append(PageUpdate(segment.request_row, index, 0, pages))
    for segment in segments:
        if segment.samples:
            plan.sample_specs.append(SampleSpec(segment.request_row, sampling or Sampling()))
    return plan
