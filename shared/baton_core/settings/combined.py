"""All sections together, and what follows from several of them."""

from typing import Any, Self

from pydantic import ValidationError, model_validator

from baton_core.errors import StartupError
from baton_core.layout import Layout, Role
from baton_core.settings.access import SECRETS, AccessSettings
from baton_core.settings.engine import DeviceSettings, EngineSettings
from baton_core.settings.experts import EXPERTS_STAY, ExpertSettings
from baton_core.settings.fields import flag
from baton_core.settings.gateway import GatewaySettings
from baton_core.settings.mesh import MeshSettings
from baton_core.settings.model import ModelSettings
from baton_core.settings.parallel import ParallelSettings
from baton_core.settings.replies import ReplySettings
from baton_core.settings.speculation import SpeculationSettings
from baton_core.settings.telemetry import TelemetrySettings
from baton_core.settings.tenants import TenantSettings
from baton_core.settings.tiers import TierSettings


class Settings(
    SpeculationSettings,
    ExpertSettings,
    ParallelSettings,
    DeviceSettings,
    TierSettings,
    EngineSettings,
    TelemetrySettings,
    TenantSettings,
    AccessSettings,
    ReplySettings,
    GatewaySettings,
    MeshSettings,
    ModelSettings,
):
    """All sections. Every service takes them all, so one set of flags describes a mesh."""

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Flags over variables over defaults. Anything wrong is one line that names the flag."""
        try:
            return cls(**flags)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["loc"]:
                name = str(first["loc"][0])
                value = "" if name in SECRETS else f" {first['input']}"
                message = f"{flag(name)}{value}: {message}"
            raise StartupError(message) from None

    @model_validator(mode="after")
    def _check_deterministic(self) -> Self:
        if self.deterministic and self.collectives == "fast":
            raise ValueError(
                "--deterministic needs --collectives exact: an all-reduce sums in an order that "
                "depends on the batch"
            )
        return self

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if self.has_host_tier and self.disable_radix_cache:
            raise ValueError(
                "cache tiers extend the prefix cache, which --disable-radix-cache stops"
            )
        return self

    @property
    def roles(self) -> list[Role]:
        """The role of each worker in the mesh."""
        prefill: list[Role] = ["prefill"] * self.prefill_workers
        decode: list[Role] = ["decode"] * self.decode_workers
        return prefill + decode

    @property
    def widths(self) -> set[int]:
        """The numbers of ranks that the mesh's workers have."""
        own_sizes = {"prefill": self.prefill_tp_size, "decode": self.decode_tp_size}
        return {own_sizes[role] or self.tp_size for role in self.roles}

    def layout(self, role: Role) -> Layout:
        """Context parallelism goes to the role that prefills; DP attention goes everywhere else."""
        own_size = self.prefill_tp_size if role == "prefill" else self.decode_tp_size
        ranks = own_size or self.tp_size
        size = f"{flag(f'{role}_tp_size' if own_size else 'tp_size')} {ranks}"
        splits_prompts = (self.attn_cp_size or 1) > 1 or (
            self.enable_nsa_prefill_context_parallel and self.attn_cp_size is None
        )
        dp_size = 1 if role == "prefill" and splits_prompts else self.dp_size
        if ranks % dp_size:
            raise StartupError(f"{size} is not a multiple of --dp-size {dp_size}")
        cp_size = 1
        if splits_prompts and (role == "prefill" or self.prefill_workers == 0):
            cp_size = self.attn_cp_size or ranks // dp_size
        if ranks % (dp_size * cp_size):
            replicas = f"--dp-size {dp_size} times " if dp_size > 1 else ""
            raise StartupError(f"{size} is not a multiple of {replicas}--attn-cp-size {cp_size}")
        if ranks % self.nnodes:
            raise StartupError(f"{size} is not a multiple of --nnodes {self.nnodes}")
        return Layout(ranks, dp_size, cp_size)

    def notices(self, *, on_gpu: bool) -> list[str]:
        """A line for each flag that was given and does nothing, or less than in SGLang."""
        reasons = {
            "trust_remote_code": "code in a checkpoint never runs",
            "enable_metrics": "the gateway always serves /metrics",
            "eplb_algorithm": "there is one placement algorithm",
            "eplb_rebalance_num_iterations": EXPERTS_STAY,
            "eplb_rebalance_layers_per_chunk": EXPERTS_STAY,
            "eplb_min_rebalancing_utilization_threshold": EXPERTS_STAY,
            "expert_distribution_recorder_buffer_size": "a record sums all of its steps",
            "ep_dispatch_algorithm": "a token's position chooses among an expert's copies",
            **self.idle_tier_flags,
        }
        if self.widths == {1}:
            placing = ("ep_num_redundant_experts", "init_expert_location")
            reasons |= dict.fromkeys(placing, "a worker's one rank holds every expert")
        if on_gpu:
            reasons["cpu_threads"] = "the ranks run on GPUs"
        else:
            gpu_only = DeviceSettings.model_fields.keys() - {"device"}
            reasons |= dict.fromkeys(sorted(gpu_only), "the ranks run on CPUs")
        lines = [
            f"{flag(name)} has no effect: {reason}"
            for name, reason in reasons.items()
            if name in self.model_fields_set
        ]
        if self.enable_eplb:
            lines.append(
                f"--enable-eplb only counts tokens: {EXPERTS_STAY}. To balance them, save the "
                "reply of /dump_expert_distribution_record and restart with --init-expert-location"
            )
        return lines

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        given = self.model_dump(exclude_unset=True)
        return {
            f"BATON_{name.upper()}": "" if value is None else str(value)
            for name, value in given.items()
        }
