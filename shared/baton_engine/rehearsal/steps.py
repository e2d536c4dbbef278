"""Steps of a stated size, with made-up requests, to rehearse or to time."""

import random
from dataclasses import dataclass
from itertools import count, islice

from baton_core.generation import Sampling
from baton_engine.config.engine_config import EngineConfig
from baton_engine.scheduling.plan import Draw, Plan, ReplicaPlan, Segment


@dataclass(frozen=True)
class Step:
    """Its requests are spread over the replicas, round-robin."""

    decoding: int = 0  # requests, each with a full draft
    prompts: int = 0
    prompt_tokens: int = 0  # in each prompt's chunk
    context: int = 0  # tokens that each request has cached already

    def __str__(self) -> str:
        parts = []
        if self.decoding:
            parts.append(f"decode {self.decoding}")
        if self.prompts:
            parts.append(f"prefill {self.prompts} × {self.prompt_tokens:,}")
        return " + ".join(parts) + (f" at {self.context:,}" if self.context else "")

    def plan(self, config: EngineConfig, cache_pages: int) -> Plan:
        """No two requests share a page, unless the cache is too small for that."""
        replicas = range(config.layout.dp_size)
        return Plan([self._replica_plan(replica, config, cache_pages) for replica in replicas])

    def _replica_plan(self, replica: int, config: EngineConfig, cache_pages: int) -> ReplicaPlan:
        settings, drafts = config.settings, config.settings.draft_length
        free_pages = (page % cache_pages for page in count())
        choices = random.Random(replica).choices  # real tokens spread over the experts

        def segment(length: int, draw: Draw | None) -> Segment:
            tokens = choices(range(config.model.vocab_size), k=length)
            pages = -(-(self.context + length + drafts) // settings.page_size)
            next_token = None if draw else 0
            return Segment(tokens, self.context, list(islice(free_pages, pages)), next_token, draw)

        def share(requests: int) -> range:
            return range(replica, requests, config.layout.dp_size)

        decodes = [segment(1 + drafts, Draw(Sampling(), drafts)) for _ in share(self.decoding)]
        prompts = [segment(self.prompt_tokens, None) for _ in share(self.prompts)]
        return ReplicaPlan(decodes + prompts)
