"""Reads `--init-expert-location`: Baton's saved counts, or SGLang's counts or placement as JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from baton_core.errors import StartupError
from baton_core.expert_counts import FORMAT, VERSION, Counts, CountTables, add_counts
from baton_core.layout import Role
from baton_core.settings import TRIVIAL_PLACEMENT, Settings
from baton_core.text_files import read_text
from baton_engine.models.config import DecoderConfig

_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl")
_CONVERT = (
    'python -c "import json, sys, torch; '
    "data = torch.load(sys.argv[1], map_location='cpu', weights_only=True); "
    'print(json.dumps(data, default=torch.Tensor.tolist))" FILE.pt > counts.json'
)


@dataclass(frozen=True)
class ExpertLocation:
    """Both are by layer index, and either may lack a layer."""

    loads: dict[int, Sequence[float]] = field(default_factory=dict)  # each expert's tokens
    slots: dict[int, Sequence[int]] = field(default_factory=dict)  # the expert in each slot


class _CountsByStep(msgspec.Struct):
    logical_count: list[Counts]


class _Placement(msgspec.Struct):
    physical_to_logical_map: list[list[int]]


def read_location(settings: Settings, model: DecoderConfig, role: Role | None) -> ExpertLocation:
    """With the loads of that role where the file has them, and otherwise of the whole mesh."""
    source = settings.init_expert_location
    if source == TRIVIAL_PLACEMENT:
        return ExpertLocation()
    is_inline = source.lstrip().startswith(("{", "["))
    try:
        document = _parse(source if is_inline else _read_file(Path(source)))
        _check_format(document)
        if "physical_to_logical_map" in document:
            return _read_placement(document, model, settings.ep_num_redundant_experts)
        return _read_counts(document, model, role)
    except StartupError as error:  # it names the file
        raise StartupError(f"--init-expert-location {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        name = "" if is_inline else f" {source}"
        raise StartupError(f"--init-expert-location{name}: {error}") from None


def _read_file(path: Path) -> str:
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise ValueError(f"Baton loads no pickle; convert it to JSON with: {_CONVERT}")
    return read_text(path.expanduser())


def _parse(text: str) -> Any:
    if not text.strip():
        raise ValueError("it is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _check_format(document: Any) -> None:
    keys = document.keys() if isinstance(document, dict) else set()
    if not keys & {"logical_count", "physical_to_logical_map", "format"}:
        raise ValueError(
            "expected a JSON object with logical_count or physical_to_logical_map, such as a "
            "successful reply of /dump_expert_distribution_record"
        )
    if document.get("format", FORMAT) != FORMAT:
        raise ValueError(f"its format is {document['format']}, not {FORMAT}")
    if document.get("version", VERSION) != VERSION:
        raise ValueError(f"its version is {document['version']!r}; this release reads {VERSION}")


def _read_counts(
    document: dict[str, Any], model: DecoderConfig, role: Role | None
) -> ExpertLocation:
    match document.get("logical_count"):
        case [[list(), *_], *_]:
            tables = msgspec.convert(document, _CountsByStep).logical_count
            by_role = {}
        case _:
            saved = msgspec.convert(document, CountTables)
            tables = [saved.logical_count]
            by_role = saved.logical_count_by_role
    for table in (*tables, *by_role.values()):
        for layer, row in _expert_layers(table, model).items():
            if len(row) != model.expert_count:
                raise ValueError(
                    f"layer {layer} has counts for {len(row)} experts, but this model has "
                    f"{model.expert_count}"
                )
    loads = _counted_layers(add_counts(tables), model)
    if not loads:
        raise ValueError("every count is zero; record them while the mesh serves requests")
    if role in by_role:
        loads |= _counted_layers(by_role[role], model)
    return ExpertLocation(loads=loads)


def _read_placement(
    document: dict[str, Any], model: DecoderConfig, redundant: int
) -> ExpertLocation:
    table = msgspec.convert(document, _Placement).physical_to_logical_map
    slots = _expert_layers(table, model)
    experts = set(range(model.expert_count))
    for layer, row in slots.items():
        if unknown := set(row) - experts:
            raise ValueError(
                f"layer {layer} names expert {min(unknown)}, but this model's are 0 to "
                f"{model.expert_count - 1}"
            )
        if missing := experts - set(row):
            raise ValueError(f"layer {layer} has no slot for expert {min(missing)}")
        if len(row) != model.expert_count + redundant:
            raise ValueError(
                f"layer {layer} has {len(row)} slots, which needs --ep-num-redundant-experts "
                f"{len(row) - model.expert_count}, not {redundant}"
            )
    return ExpertLocation(slots=slots)


def _counted_layers(table: Counts, model: DecoderConfig) -> dict[int, Sequence[float]]:
    return {layer: row for layer, row in _expert_layers(table, model).items() if any(row)}


def _expert_layers(table: list[list[Any]], model: DecoderConfig) -> dict[int, Sequence[Any]]:
    layers = model.num_hidden_layers
    if not layers <= len(table) <= layers + model.draft_layers:
        raise ValueError(
            f"it has rows for {len(table)} layers, but this model has {layers}; each layer needs "
            "a row, even one without experts"
        )
    return {layer: row for layer, row in enumerate(table) if model.has_experts(layer)}
