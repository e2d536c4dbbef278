"""Every server flag of SGLang 0.5.6 and 1.0.1 and of vLLM 0.35, and a few of other releases."""

from baton_cli.peers.table import (
    access,
    cache,
    disaggregation,
    kernels,
    model,
    other_models,
    parallel,
    replies,
    scheduling,
    speculation,
    telemetry,
)

TOPICS = [
    model.TOPIC,
    parallel.TOPIC,
    disaggregation.TOPIC,
    cache.TOPIC,
    scheduling.TOPIC,
    speculation.TOPIC,
    kernels.TOPIC,
    replies.TOPIC,
    access.TOPIC,
    telemetry.TOPIC,
    other_models.TOPIC,
]
