"""How the gateway reads requests and writes replies."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from baton_core.settings.fields import Port, Seconds, Section, setting


class GatewaySettings(Section):
    grpc_port: Port = setting(0, "Port of the gateway's gRPC API; 0 takes a free one.")
    chat_template: Path | None = setting(None, "A Jinja file to use instead of the model's format.")
    tool_call_parser: str | None = setting(None, "Call format. Default: the model's.")
    reasoning_parser: str | None = setting(None, "Reasoning format. Default: the model's.")
    max_failovers: Annotated[int, Field(ge=0)] = setting(
        3, "Most times that a reply moves to another decode worker because its own was lost."
    )
    failover_timeout: Seconds = setting(
        30, "Seconds that a reply whose worker was lost waits for another to come up."
    )
