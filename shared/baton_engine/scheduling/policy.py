"""What a worker's configuration means for its schedulers."""

from baton_engine.config.engine_config import EngineConfig
from baton_engine.scheduling.plan import StepPlan
from baton_engine.scheduling.scheduler import SchedulerConfig
from baton_engine.step.graphs import prompt_room


def scheduler_config(config: EngineConfig, *, prefix_cache: bool) -> SchedulerConfig:
    return SchedulerConfig(
        chunk_size=config.chunk_size,
        max_running=config.max_running,
        prefix_cache=prefix_cache,
        draft_steps=config.draft_steps,
        proposer_needs_tokens=config.proposer.runs_on_host,
        graph_batch=max(config.graph_batch_sizes, default=0),
        graph_prompt_room=prompt_room(config.chunk_size),
        ageing_seconds=config.settings.priority_ageing_seconds,
    )


def may_overlap(config: EngineConfig, plan: StepPlan) -> bool:
    """Whether the next step is planned and launched while this one runs."""
    return config.overlaps and plan.computes
