"""A worker's cache, batches and device."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from baton_core.settings.fields import Count, Section, setting

DEFAULT_CHUNK_SIZE = 2048


class EngineSettings(Section):
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = setting(
        "auto", "Precision of a latent (MLA) KV cache; auto follows --dtype."
    )
    page_size: Count = setting(16, "Tokens in a cache page.")
    max_total_tokens: Count | None = setting(
        None, "Tokens in the cache of each data-parallel rank. Default: sized from memory."
    )
    max_running_requests: Count = setting(256, "Most requests that a worker runs at once.")
    max_queued_requests: Annotated[int, Field(ge=0)] = setting(
        256, "Most requests that a decode worker holds beyond those. The next gets a 429."
    )
    chunked_prefill_size: int | None = setting(
        None,
        "Most prompt tokens in a step, divided among the data-parallel replicas; -1 for no limit. "
        f"Default: {DEFAULT_CHUNK_SIZE} for each replica.",
    )
    disable_radix_cache: bool = setting(False, "Turn the prefix cache off.")
    deterministic: bool = setting(
        False, "Give a request the same logits in any batch. The CPU kernels always do."
    )
    cpu_threads: Count | None = setting(
        None, "Kernel threads for each rank. Default: the cores, shared among a worker's ranks."
    )
    watchdog_timeout: Annotated[float, Field(gt=0)] = setting(
        300, "Seconds that a step may take before the worker gives up and exits."
    )
    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] = setting(
        0.85,
        "Most of the memory that weights and caches may take. A GPU also keeps room for a step.",
    )

    @field_validator("chunked_prefill_size")
    @classmethod
    def _positive_or_off(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError("must be positive, or -1 for no limit")
        return size


class DeviceSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes GPUs if there are any.")
    base_gpu_id: Annotated[int, Field(ge=0)] = setting(0, "The GPU of the first rank.")
    cuda_graph_max_bs: Count | None = setting(
        None,
        "Largest batch of a replica that runs as a graph. Default: every batch that it admits.",
    )
    kv_transfer: Literal["auto", "host"] = setting(
        "auto",
        "auto hands the KV cache from GPU to GPU by NCCL; host sends it through host memory.",
    )
    disable_cuda_graph: bool = setting(False, "Launch every kernel from Python.")
    disable_overlap_schedule: bool = setting(False, "Finish each step before planning the next.")
