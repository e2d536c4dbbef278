"""Logs and traces."""

from pathlib import Path
from typing import Literal

from baton_core.settings.fields import Section, setting


class TelemetrySettings(Section):
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "What to log.")
    log_format: Literal["text", "json"] = setting("text", "json makes each line one object.")
    log_requests: bool = setting(False, "Add each request's body to its log line.")
    otlp_traces_endpoint: str | None = setting(
        None, "OTLP collector: HOST:PORT for gRPC, or a URL that ends in /v1/traces for HTTP."
    )
    enable_trace: bool = setting(False, "Export traces even with no endpoint given: to localhost.")
    profile_dir: Path | None = setting(
        None, "Where each rank saves its torch profile. Default: ~/.cache/baton/profiles."
    )
    enable_metrics: bool = setting(False, "No effect: the gateway always serves /metrics.")
