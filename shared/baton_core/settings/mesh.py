"""Which services a mesh has, and how they find each other."""

from typing import Annotated

from pydantic import Field

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, is_loopback_alias, is_wildcard, routable_host
from baton_core.settings.fields import Count, Port, Seconds, Section, setting

GATEWAY_PORT = 8000


class MeshSettings(Section):
    host: str = setting(LOOPBACK, "Address to listen on.")
    port: Port | None = setting(
        None, f"The gateway's HTTP port ({GATEWAY_PORT}), or a worker's gRPC port (a free one)."
    )
    advertise_host: str | None = setting(
        None, "Where peers reach a worker. Default: --host, or for a wildcard a routable address."
    )
    disaggregation_bootstrap_port: Port = setting(
        0,
        "A decode worker's port at which prefill ranks meet its own; 0 takes a free one. Under "
        "baton serve, each further decode worker takes the next port.",
    )
    prefill_workers: Annotated[int, Field(ge=0)] = setting(
        1, "Prefill workers; with 0, decode workers compute their own prompts."
    )
    decode_workers: Count = setting(1, "Decode workers.")
    mesh_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=128)] = setting(
        "default", "Meshes with different names share NATS and Redis without meeting."
    )
    nats_url: str | None = setting(
        None, "NATS server on which workers announce themselves. Separate several with commas."
    )
    redis_url: str | None = setting(
        None,
        "Redis server for sessions, or its Sentinels as redis+sentinel://HOST,HOST/NAME. "
        "Default: in memory.",
    )
    worker_addresses: str | None = setting(
        None, "Comma-separated HOST:PORT of the workers, for a gateway without NATS."
    )
    await_workers: Annotated[int, Field(ge=0)] = setting(
        0, "A new gateway is unhealthy until it has seen this many workers. baton serve sets it."
    )
    embedded: bool = setting(False, "Start no NATS or Redis server, even if one is installed.")
    min_handoff_tokens: Count = setting(
        256, "Fewest uncached prompt tokens that go through a prefill worker."
    )
    max_pairs: Count = setting(
        32,
        "Most ranks of other workers that a rank keeps a hand-off group with; each costs memory.",
    )
    drain_timeout: Seconds = setting(30, "Seconds that running requests get after SIGTERM.")

    @property
    def gateway_port(self) -> int:
        return GATEWAY_PORT if self.port is None else self.port

    @property
    def peer_host(self) -> str:
        """Where other workers and gateways reach this one."""
        if not is_wildcard(self.host):
            return self.advertise_host or self.host
        if self.advertise_host is None:
            return routable_host(with_ipv6=":" in self.host)
        if is_loopback_alias(self.advertise_host):
            raise StartupError(
                f"--advertise-host {self.advertise_host} resolves to a loopback address here, so "
                "no other machine could connect to this worker's ranks; give an IP address"
            )
        return self.advertise_host
