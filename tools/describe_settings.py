"""Writes `Settings` into the manual and the chart's schema, and the peers' flags into the manual:
`python -m tools.describe_settings`."""

import json
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from baton_core.settings import Settings, flag
from tools.describe_peer_flags import peer_tables

_ROOT = Path(__file__).parents[1]
_MANUAL = _ROOT / "docs" / "settings.md"
_PEER_FLAGS = _ROOT / "docs" / "peer-flags.md"
_SCHEMA = _ROOT / "helm" / "baton" / "values.schema.json"
_MARK = "Written by `make settings`, from here to the end."

# The chart derives these from its other values, or keeps them in a Secret.
_SET_BY_THE_CHART = {
    "model_path", "host", "port", "grpc_port", "advertise_host", "device", "base_gpu_id",
    "prefill_workers", "decode_workers", "worker_addresses", "await_workers", "embedded",
    "tp_size", "prefill_tp_size", "decode_tp_size", "nnodes", "node_rank", "dist_init_addr",
    "nats_url", "redis_url", "api_key", "mesh_secret", "tls_cert", "tls_key", "tls_ca",
    "nats_password", "redis_password", "admin_api_key", "api_keys_file", "hicache_storage_dir",
}  # fmt: skip
_CONSTRAINTS = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "pattern")


def expected() -> dict[Path, str]:
    """Each file as it should be."""
    return {
        _MANUAL: _head(_MANUAL) + _tables(),
        _PEER_FLAGS: _head(_PEER_FLAGS) + peer_tables(),
        _SCHEMA: _head(_SCHEMA) + _chart_settings(),
    }


def _head(path: Path) -> str:
    head, mark, tail = path.read_text(encoding="utf-8").partition(_MARK)
    return head + mark + tail.partition("\n")[0] + "\n"


def _schema(name: str) -> dict[str, Any]:
    """Of the setting's value when it is given."""
    schema = Settings.model_json_schema()["properties"][name]
    given = schema.get("anyOf", [schema])[0]
    return {key: given[key] for key in _CONSTRAINTS if key in given}


def _tables() -> str:
    lines = []
    for section in reversed(Settings.__bases__):
        fields: dict[str, FieldInfo] = section.model_fields  # type: ignore[attr-defined]
        title = section.__name__.removesuffix("Settings")
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [_row(name, field) for name, field in fields.items()]
    return "\n".join(lines) + "\n"


def _row(name: str, field: FieldInfo) -> str:
    extra: Any = field.json_schema_extra
    flags = ", ".join(f"`{each}`" for each in [flag(name), *extra["aliases"]])
    default = "off" if field.default is False else ""
    if field.default not in (None, "") and not default:
        default = f"`{field.default}`"
    meaning = field.description or ""
    if choices := _schema(name).get("enum"):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| {flags} | {default} | {meaning} |"


def _chart_settings() -> str:
    rows = []
    for name in sorted(Settings.model_fields.keys() - _SET_BY_THE_CHART):
        schema = _schema(name)
        schema["type"] = [schema["type"], "null"]  # with which a role drops a shared setting
        if "enum" in schema:
            schema["enum"].append(None)
        rows.append(f'        "{flag(name).removeprefix("--")}": {json.dumps(schema)}')
    opening = ['"type": "object",', '"additionalProperties": false,', '"properties": {']
    closing = ["      }", "    }", "  }", "}", ""]
    return "\n".join([*(f"      {line}" for line in opening), ",\n".join(rows), *closing])


if __name__ == "__main__":
    for path, text in expected().items():
        path.write_text(text, encoding="utf-8")
