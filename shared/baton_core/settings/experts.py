"""Where the experts are placed, and how their tokens are counted."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from baton_core.settings.fields import Section, setting

TRIVIAL_PLACEMENT = "trivial"
EXPERTS_STAY = "experts do not move while a worker serves"


class ExpertSettings(Section):
    ep_num_redundant_experts: Annotated[int, Field(ge=0)] = setting(
        0, "Extra copies of the busiest experts in each layer, spread over a worker's ranks."
    )
    init_expert_location: str = setting(
        TRIVIAL_PLACEMENT,
        "The experts' token counts, from which to start balanced, or their placement: a JSON file, "
        "or the JSON itself.",
    )
    expert_distribution_recorder_mode: Literal["stat", "stat_approx"] | None = setting(
        None, "Count the tokens of each expert. Both modes count exactly."
    )
    expert_distribution_recorder_dir: Path | None = setting(
        None, "A folder in which the gateway also saves each dump of the counts."
    )
    enable_expert_distribution_metrics: bool = setting(
        False, "The same as --expert-distribution-recorder-mode stat."
    )
    enable_eplb: bool = setting(
        False, "Count the tokens of each expert. Experts do not move while a worker serves."
    )
    eplb_algorithm: str | None = setting(None, "No effect: there is one placement algorithm.")
    eplb_rebalance_num_iterations: int | None = setting(None, f"No effect: {EXPERTS_STAY}.")
    eplb_rebalance_layers_per_chunk: int | None = setting(None, f"No effect: {EXPERTS_STAY}.")
    eplb_min_rebalancing_utilization_threshold: float | None = setting(
        None, f"No effect: {EXPERTS_STAY}."
    )
    expert_distribution_recorder_buffer_size: int | None = setting(
        None, "No effect: a record sums all of its steps."
    )
    ep_dispatch_algorithm: Literal["static", "dynamic"] | None = setting(
        None, "No effect: a token's position chooses among an expert's copies."
    )

    @property
    def counts_experts(self) -> bool:
        has_mode = self.expert_distribution_recorder_mode is not None
        return has_mode or self.enable_eplb or self.enable_expert_distribution_metrics
