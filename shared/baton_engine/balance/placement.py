"""Which expert each rank holds in each of its slots."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import lcm

from baton_core.errors import StartupError
from baton_core.layout import Layout, Role
from baton_core.settings import TRIVIAL_PLACEMENT, Settings
from baton_engine.balance.location_file import read_location
from baton_engine.balance.packing import pack_experts
from baton_engine.models.config import DecoderConfig

# By layer index: the expert in each slot. Rank r holds the r-th equal part of the slots.
ExpertSlots = dict[int, tuple[int, ...]]


def place_experts(
    settings: Settings, model: DecoderConfig, layout: Layout, role: Role | None = None
) -> ExpertSlots:
    """Has an entry for each layer with experts that the worker runs, the draft layer included.

    It balances the saved counts of that role, or without a role those of the whole mesh.
    """
    depth = model.num_hidden_layers + settings.uses_draft_layer
    layers = [layer for layer in range(depth) if model.has_experts(layer)]
    if not layers:
        _refuse_expert_flags(settings)
        return {}
    experts = model.expert_count
    location = read_location(settings, model, role)
    in_order = tuple(range(experts))
    if layout.ranks == 1:  # the redundant experts are for the mesh's wider workers
        return dict.fromkeys(layers, in_order)
    _check_slots(settings, experts, layout.ranks)
    slots = experts + settings.ep_num_redundant_experts

    @cache  # layers without counts share one result
    def pack(loads: tuple[float, ...]) -> tuple[int, ...]:
        packing = pack_experts(loads, slots, layout.ranks, settings.nnodes, model.expert_groups)
        return tuple(chain.from_iterable(packing))

    def place(layer: int) -> tuple[int, ...]:
        if layer in location.slots:
            return _without_repeats(location.slots[layer], layout.ranks)
        if layer in location.loads:
            return pack(tuple(map(float, location.loads[layer])))
        return pack((1,) * experts) if slots > experts else in_order

    return {layer: place(layer) for layer in layers}


def _refuse_expert_flags(settings: Settings) -> None:
    if settings.ep_num_redundant_experts:
        raise StartupError("--ep-num-redundant-experts must be 0, since this model has no experts")
    if settings.init_expert_location != TRIVIAL_PLACEMENT:
        raise StartupError("--init-expert-location needs a model with experts, and this has none")


def _check_slots(settings: Settings, experts: int, ranks: int) -> None:
    redundant = settings.ep_num_redundant_experts
    slots = experts + redundant
    if slots > experts * ranks:
        problem = f"{ranks} ranks have room for only {experts * (ranks - 1)} redundant experts"
    elif slots % ranks:
        extra = f" and {redundant} redundant ones" if redundant else ""
        problem = f"the model's {experts} experts{extra} cannot be split over {ranks} ranks"
    else:
        return
    widths = (settings.widths | {ranks}) - {1}
    step = lcm(*widths)
    usable = range(-experts % step, experts * (min(widths) - 1) + 1, step)
    nearest = sorted(sorted(usable, key=lambda count: abs(count - redundant))[:2])
    values = " or ".join(map(str, nearest))
    advice = f", or set --ep-num-redundant-experts to {values}" if nearest else ""
    raise StartupError(f"{problem}; change --tp-size{advice}")


def _without_repeats(slots: Sequence[int], ranks: int) -> tuple[int, ...]:
    """SGLang may put two copies on one rank. The second gives way to the least copied expert."""
    copies = Counter(slots)
    size = len(slots) // ranks
    placed: list[int] = []
    for first in range(0, len(slots), size):
        held = list(dict.fromkeys(slots[first : first + size]))
        while len(held) < size:
            absent = copies.keys() - set(held)
            held.append(min(absent, key=lambda expert: (copies[expert], expert)))
            copies[held[-1]] += 1
        placed += held
    return tuple(placed)
