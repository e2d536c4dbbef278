"""How a worker is spread over ranks and nodes."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from baton_core.network import split_address
from baton_core.settings.fields import Count, Section, setting


class ParallelSettings(Section):
    tp_size: Count = setting(1, "Ranks in each worker.", "--tp", "--tensor-parallel-size")
    prefill_tp_size: Count | None = setting(None, "Overrides --tp-size for prefill workers.")
    decode_tp_size: Count | None = setting(None, "Overrides --tp-size for decode workers.")
    dp_size: Count = setting(
        1, "Data-parallel attention replicas in a worker.", "--dp", "--data-parallel-size"
    )
    enable_dp_attention: bool = setting(False, "Give each of --dp-size replicas its own requests.")
    attn_cp_size: Count | None = setting(None, "Ranks that split the tokens of a prompt.")
    enable_nsa_prefill_context_parallel: bool = setting(
        False, "Split prompts over --attn-cp-size ranks, or over all of them."
    )
    collectives: Literal["auto", "exact", "fast"] = setting(
        "auto",
        "exact gives the same bits in every layout; fast uses row-parallel layers and an "
        "all-reduce. auto is fast on GPUs, and exact on CPUs or with --deterministic.",
    )
    nnodes: Count = setting(
        1, "Nodes that a worker spans. Under baton serve, those of the whole mesh."
    )
    node_rank: Annotated[int, Field(ge=0)] = setting(0, "Which of those nodes this is.")
    dist_init_addr: str | None = setting(None, "HOST:PORT on node 0 at which the nodes meet.")

    @field_validator("dist_init_addr")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @model_validator(mode="after")
    def _check_parallel_flags(self) -> Self:
        if self.dp_size > 1 and not self.enable_dp_attention:
            raise ValueError(
                "--dp-size needs --enable-dp-attention; for whole copies use --decode-workers"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} needs --nnodes above that")
        if self.nnodes > 1 and self.dist_init_addr is None:
            raise ValueError("--nnodes above 1 needs --dist-init-addr")
        return self
