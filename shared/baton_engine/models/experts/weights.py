"""The two ways in which checkpoints store experts. Each reads the given experts, in that order."""

from collections.abc import Sequence

from baton_engine.models.layers import MLP_NAMES
from baton_engine.weights.formats import Weight
from baton_engine.weights.loader import Loader

ExpertWeights = tuple[Weight, Weight, Weight]  # stacks of gate, up and down

# transformers' own names, under which it saves with `save_original_format=False`.
FUSED_GATE_UP = "experts.gate_up_proj"
FUSED_DOWN = "experts.down_proj"


def stored_experts(
    load: Loader, shape: tuple[int, int, int], experts: Sequence[int]
) -> ExpertWeights:
    """In whichever way the checkpoint has them. `shape` is [all the experts, hidden, width]."""
    if FUSED_GATE_UP in load:
        return fused_experts(load, experts, shape)
    _, hidden, width = shape
    return separate_experts(load, experts, hidden, width)


def separate_experts(
    load: Loader,
    experts: Sequence[int],
    hidden: int,
    width: int,
    names: tuple[str, str, str] = MLP_NAMES,
) -> ExpertWeights:
    """From three tensors for each expert."""

    def stack(name: str, shape: tuple[int, int]) -> Weight:
        return load.stack([f"experts.{expert}.{name}" for expert in experts], shape)

    gate, up, down = names
    return stack(gate, (width, hidden)), stack(up, (width, hidden)), stack(down, (hidden, width))


def fused_experts(
    load: Loader,
    experts: Sequence[int],
    shape: tuple[int, int, int],
    gate_up: str = FUSED_GATE_UP,
    down: str = FUSED_DOWN,
) -> ExpertWeights:
    """From two tensors that hold every expert's. `shape` is that of the second."""
    count, hidden, width = shape
    both = load.selected_rows(gate_up, (count, 2 * width, hidden), experts)
    return (
        both.map(lambda weight: weight[:, :width]),
        both.map(lambda weight: weight[:, width:]),
        load.selected_rows(down, shape, experts),
    )
