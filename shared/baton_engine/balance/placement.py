"""Which expert each rank holds in each of its slots."""

from baton_core.layout import Layout
from baton_core.settings import Settings
from baton_engine.models.config import DecoderConfig, check_divides

# By layer index: the expert in each slot. Rank r holds the r-th equal part of the slots.
ExpertSlots = dict[int, tuple[int, ...]]


def place_experts(settings: Settings, model: DecoderConfig, layout: Layout) -> ExpertSlots:
    """Has an entry for each layer with experts that the worker runs, the draft layer included."""
    depth = model.num_hidden_layers + settings.uses_draft_layer
    layers = [layer for layer in range(depth) if model.has_experts(layer)]
    slots = model.expert_count + settings.ep_num_redundant_experts
    if layers:
        check_divides(slots, "experts", layout.ranks)
    return {layer: tuple(slot % model.expert_count for slot in range(slots)) for layer in layers}
