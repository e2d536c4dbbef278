"""Every setting, validated once and frozen. Each is a flag and a `BATON_*` variable."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from baton_core.errors import StartupError
from baton_core.layout import Layout, Role
from baton_core.network import (
    LOOPBACK,
    is_loopback_alias,
    is_wildcard,
    routable_host,
    split_address,
)

GATEWAY_PORT = 8000
DEFAULT_DRAFT_STEPS = 3
DEFAULT_CHUNK_SIZE = 2048
TRIVIAL_PLACEMENT = "trivial"

Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]

Quantization = Literal["int4", "int8"]

_SECRETS = ("api_key", "mesh_secret")
_EXPERTS_STAY = "experts do not move while a worker serves"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(default: Any, description: str, *aliases: str) -> Any:
    return Field(default, description=description, json_schema_extra={"aliases": list(aliases)})


class _Section(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATON_", env_ignore_empty=True, frozen=True, protected_namespaces=()
    )


class ModelSettings(_Section):
    model_path: str = _setting("", "A hub name or a folder of safetensors.", "--model")
    served_model_name: str | None = _setting(None, "The name in the API. Default: the model path.")
    dtype: Literal["auto", "bfloat16", "float32"] = _setting(
        "auto", "Precision of weights and caches; auto is bfloat16."
    )
    quantization: Quantization | None = _setting(
        None, "Round the weights to integers while loading. Default: the checkpoint's precision."
    )
    quantization_cache_dir: Path | None = _setting(
        None, "Where rounded weights are kept for later starts. Default: ~/.cache/baton/quantized."
    )
    context_length: Count | None = _setting(
        None, "Most tokens in a request. Default: the model's limit, or what the cache holds."
    )
    trust_remote_code: bool = _setting(False, "No effect: code in a checkpoint never runs.")
    model_loader_extra_config: str | None = _setting(
        None, "JSON as in SGLang. Its num_threads is how many threads of a rank read the weights."
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path


class GatewaySettings(_Section):
    grpc_port: Port = _setting(0, "Port of the gateway's gRPC API; 0 takes a free one.")
    chat_template: Path | None = _setting(
        None, "A Jinja file to use instead of the model's format."
    )
    tool_call_parser: str | None = _setting(None, "Call format. Default: the model's.")
    reasoning_parser: str | None = _setting(None, "Reasoning format. Default: the model's.")
    max_failovers: Annotated[int, Field(ge=0)] = _setting(
        3, "Most times that a reply moves to another decode worker because its own was lost."
    )
    failover_timeout: Seconds = _setting(
        30, "Seconds that a reply whose worker was lost waits for another to come up."
    )


class MeshSettings(_Section):
    host: str = _setting(LOOPBACK, "Address to listen on.")
    port: Port | None = _setting(
        None, f"The gateway's HTTP port ({GATEWAY_PORT}), or a worker's gRPC port (a free one)."
    )
    advertise_host: str | None = _setting(
        None, "Where peers reach a worker. Default: --host, or for a wildcard a routable address."
    )
    disaggregation_bootstrap_port: Port = _setting(
        0,
        "A decode worker's port at which prefill ranks meet its own; 0 takes a free one. Under "
        "baton serve, each further decode worker takes the next port.",
    )
    prefill_workers: Annotated[int, Field(ge=0)] = _setting(
        1, "Prefill workers; with 0, decode workers compute their own prompts."
    )
    decode_workers: Count = _setting(1, "Decode workers.")
    mesh_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=128)] = _setting(
        "default", "Meshes with different names share NATS and Redis without meeting."
    )
    nats_url: str | None = _setting(
        None, "NATS server on which workers announce themselves. Separate several with commas."
    )
    redis_url: str | None = _setting(
        None,
        "Redis server for sessions, or its Sentinels as redis+sentinel://HOST,HOST/NAME. "
        "Default: in memory.",
    )
    worker_addresses: str | None = _setting(
        None, "Comma-separated HOST:PORT of the workers, for a gateway without NATS."
    )
    await_workers: Annotated[int, Field(ge=0)] = _setting(
        0, "A new gateway is unhealthy until it has seen this many workers. baton serve sets it."
    )
    embedded: bool = _setting(False, "Start no NATS or Redis server, even if one is installed.")
    min_handoff_tokens: Count = _setting(
        256, "Fewest uncached prompt tokens that go through a prefill worker."
    )
    max_pairs: Count = _setting(
        32,
        "Most ranks of other workers that a rank keeps a hand-off group with; each costs memory.",
    )
    drain_timeout: Seconds = _setting(30, "Seconds that running requests get after SIGTERM.")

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


class AccessSettings(_Section):
    api_key: str | None = _setting(
        None, "Key for every HTTP route but /health. Separate several with spaces."
    )
    mesh_secret: str | None = _setting(
        None, "Secret for every gRPC call and pairing. Default: the value of --api-key."
    )
    tls_cert: Path | None = _setting(None, "PEM certificate that puts every gRPC port behind TLS.")
    tls_key: Path | None = _setting(None, "PEM private key of --tls-cert.")
    tls_ca: Path | None = _setting(
        None, "PEM authority that signed the peers' certificates. Default: --tls-cert itself."
    )
    tls_server_name: str = _setting("baton", "The name that peers' certificates must bear.")
    broker_ca: Path | None = _setting(
        None, "PEM authority for tls:// NATS and rediss:// Redis. Default: the system's."
    )
    nats_creds: Path | None = _setting(None, "A NATS credentials file, with a JWT and a seed.")
    nats_password: str | None = _setting(
        None, "Password of the user in --nats-url, as it is, without a URL's escapes."
    )
    redis_password: str | None = _setting(
        None, "Password for --redis-url, as it is, without a URL's escapes."
    )

    @field_validator(*_SECRETS)
    @classmethod
    def _fits_a_header(cls, secret: str | None) -> str | None:
        if secret is None:
            return None
        secret = " ".join(secret.split())  # a file of secrets ends with a newline
        if not (secret and secret.isascii() and secret.isprintable()):
            raise ValueError("must be printable ASCII, and not empty")
        return secret

    @field_validator("tls_cert", "tls_key", "tls_ca", "broker_ca", "nats_creds")
    @classmethod
    def _is_readable(cls, path: Path | None) -> Path | None:
        try:
            if path is not None:
                path.open("rb").close()
        except OSError as error:
            raise ValueError(error.strerror) from None
        return path

    @model_validator(mode="after")
    def _check_tls_flags(self) -> Self:
        if (self.tls_cert or self.tls_key or self.tls_ca) and not (self.tls_cert and self.tls_key):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        return self

    @property
    def api_keys(self) -> list[str]:
        return (self.api_key or "").split()

    @property
    def secret(self) -> str | None:
        return self.mesh_secret or self.api_key


class TelemetrySettings(_Section):
    log_level: Literal["debug", "info", "warning", "error"] = _setting("info", "What to log.")
    log_format: Literal["text", "json"] = _setting("text", "json makes each line one object.")
    log_requests: bool = _setting(False, "Add each request's body to its log line.")
    otlp_traces_endpoint: str | None = _setting(
        None, "OTLP collector: HOST:PORT for gRPC, or a URL that ends in /v1/traces for HTTP."
    )
    enable_trace: bool = _setting(False, "Export traces even with no endpoint given: to localhost.")
    enable_metrics: bool = _setting(False, "No effect: the gateway always serves /metrics.")


class EngineSettings(_Section):
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = _setting(
        "auto", "Precision of a latent (MLA) KV cache; auto follows --dtype."
    )
    page_size: Count = _setting(16, "Tokens in a cache page.")
    max_total_tokens: Count | None = _setting(
        None, "Tokens in the cache of each data-parallel rank. Default: sized from memory."
    )
    max_running_requests: Count = _setting(256, "Most requests that a worker runs at once.")
    max_queued_requests: Annotated[int, Field(ge=0)] = _setting(
        256, "Most requests that a decode worker holds beyond those. The next gets a 429."
    )
    chunked_prefill_size: int | None = _setting(
        None,
        "Most prompt tokens in a step, divided among the data-parallel replicas; -1 for no limit. "
        f"Default: {DEFAULT_CHUNK_SIZE} for each replica.",
    )
    disable_radix_cache: bool = _setting(False, "Turn the prefix cache off.")
    deterministic: bool = _setting(
        False, "Give a request the same logits in any batch. The CPU kernels always do."
    )
    cpu_threads: Count | None = _setting(
        None, "Kernel threads for each rank. Default: the cores, shared among a worker's ranks."
    )
    watchdog_timeout: Annotated[float, Field(gt=0)] = _setting(
        300, "Seconds that a step may take before the worker gives up and exits."
    )
    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] = _setting(
        0.85,
        "Most of the memory that weights and caches may take. A GPU also keeps room for a step.",
    )

    @field_validator("chunked_prefill_size")
    @classmethod
    def _positive_or_off(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError("must be positive, or -1 for no limit")
        return size


class DeviceSettings(_Section):
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "auto takes GPUs if there are any.")
    base_gpu_id: Annotated[int, Field(ge=0)] = _setting(0, "The GPU of the first rank.")
    cuda_graph_max_bs: Count | None = _setting(
        None,
        "Largest batch of a replica that runs as a graph. Default: every batch that it admits.",
    )
    kv_transfer: Literal["auto", "host"] = _setting(
        "auto",
        "auto hands the KV cache from GPU to GPU by NCCL; host sends it through host memory.",
    )
    disable_cuda_graph: bool = _setting(False, "Launch every kernel from Python.")
    disable_overlap_schedule: bool = _setting(False, "Finish each step before planning the next.")


class ParallelSettings(_Section):
    tp_size: Count = _setting(1, "Ranks in each worker.", "--tp", "--tensor-parallel-size")
    prefill_tp_size: Count | None = _setting(None, "Overrides --tp-size for prefill workers.")
    decode_tp_size: Count | None = _setting(None, "Overrides --tp-size for decode workers.")
    dp_size: Count = _setting(
        1, "Data-parallel attention replicas in a worker.", "--dp", "--data-parallel-size"
    )
    enable_dp_attention: bool = _setting(False, "Give each of --dp-size replicas its own requests.")
    attn_cp_size: Count | None = _setting(None, "Ranks that split the tokens of a prompt.")
    enable_nsa_prefill_context_parallel: bool = _setting(
        False, "Split prompts over --attn-cp-size ranks, or over all of them."
    )
    collectives: Literal["auto", "exact", "fast"] = _setting(
        "auto",
        "exact gives the same bits in every layout; fast uses row-parallel layers and an "
        "all-reduce. auto is fast on GPUs, and exact on CPUs or with --deterministic.",
    )
    nnodes: Count = _setting(
        1, "Nodes that a worker spans. Under baton serve, those of the whole mesh."
    )
    node_rank: Annotated[int, Field(ge=0)] = _setting(0, "Which of those nodes this is.")
    dist_init_addr: str | None = _setting(None, "HOST:PORT on node 0 at which the nodes meet.")

    @field_validator("dist_init_addr")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @model_validator(mode="after")
    def _check_parallel_flags(self) -> Self:
        if self.dp_size > 1 and not self.enable_dp_attention:
            raise ValueError(
                "--dp-size needs --enable-dp-attention; for whole copies use --decode-workers"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} needs --nnodes above that")
        if self.nnodes > 1 and self.dist_init_addr is None:
            raise ValueError("--nnodes above 1 needs --dist-init-addr")
        return self


class ExpertSettings(_Section):
    ep_num_redundant_experts: Annotated[int, Field(ge=0)] = _setting(
        0, "Extra copies of the busiest experts in each layer, spread over a worker's ranks."
    )
    init_expert_location: str = _setting(
        TRIVIAL_PLACEMENT,
        "The experts' token counts, from which to start balanced, or their placement: a JSON file, "
        "or the JSON itself.",
    )
    expert_distribution_recorder_mode: Literal["stat", "stat_approx"] | None = _setting(
        None, "Count the tokens of each expert. Both modes count exactly."
    )
    expert_distribution_recorder_dir: Path | None = _setting(
        None, "A folder in which the gateway also saves each dump of the counts."
    )
    enable_expert_distribution_metrics: bool = _setting(
        False, "The same as --expert-distribution-recorder-mode stat."
    )
    enable_eplb: bool = _setting(
        False, "Count the tokens of each expert. Experts do not move while a worker serves."
    )
    eplb_algorithm: str | None = _setting(None, "No effect: there is one placement algorithm.")
    eplb_rebalance_num_iterations: int | None = _setting(None, f"No effect: {_EXPERTS_STAY}.")
    eplb_rebalance_layers_per_chunk: int | None = _setting(None, f"No effect: {_EXPERTS_STAY}.")
    eplb_min_rebalancing_utilization_threshold: float | None = _setting(
        None, f"No effect: {_EXPERTS_STAY}."
    )
    expert_distribution_recorder_buffer_size: int | None = _setting(
        None, "No effect: a record sums all of its steps."
    )
    ep_dispatch_algorithm: Literal["static", "dynamic"] | None = _setting(
        None, "No effect: a token's position chooses among an expert's copies."
    )

    @property
    def counts_experts(self) -> bool:
        has_mode = self.expert_distribution_recorder_mode is not None
        return has_mode or self.enable_eplb or self.enable_expert_distribution_metrics


class SpeculationSettings(_Section):
    speculative_algorithm: Literal["EAGLE", "NEXTN", "NGRAM"] | None = _setting(
        None, "EAGLE (or NEXTN) drafts with the model's MTP layer, NGRAM from the context."
    )
    speculative_num_steps: Count | None = _setting(
        None, f"Tokens drafted ahead. Default: {DEFAULT_DRAFT_STEPS}."
    )
    speculative_num_draft_tokens: Annotated[int, Field(ge=2)] | None = _setting(
        None, "Tokens verified in a step: one more than --speculative-num-steps."
    )
    speculative_eagle_topk: Count = _setting(1, "Branches at each draft step; only 1 is supported.")

    @field_validator("speculative_algorithm", mode="before")
    @classmethod
    def _any_case(cls, name: object) -> object:
        return name.upper() if isinstance(name, str) else name

    @model_validator(mode="after")
    def _check_speculation_flags(self) -> Self:
        steps = self.speculative_num_steps
        verified = self.speculative_num_draft_tokens
        if self.speculative_eagle_topk > 1:
            raise ValueError("--speculative-eagle-topk must be 1: drafts are chains, not trees")
        if (steps or verified) and not self.speculative_algorithm:
            raise ValueError(
                "--speculative-num-steps and --speculative-num-draft-tokens need "
                "--speculative-algorithm"
            )
        if steps and verified and verified != steps + 1:
            raise ValueError(
                f"--speculative-num-draft-tokens must be {steps + 1}, one more than "
                f"--speculative-num-steps, not {verified}"
            )
        return self

    @property
    def draft_length(self) -> int:
        if self.speculative_algorithm is None:
            return 0
        if self.speculative_num_draft_tokens:
            return self.speculative_num_draft_tokens - 1
        return self.speculative_num_steps or DEFAULT_DRAFT_STEPS

    @property
    def uses_draft_layer(self) -> bool:
        return self.speculative_algorithm in ("EAGLE", "NEXTN")


class Settings(
    SpeculationSettings,
    ExpertSettings,
    ParallelSettings,
    DeviceSettings,
    EngineSettings,
    TelemetrySettings,
    AccessSettings,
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
                value = "" if name in _SECRETS else f" {first['input']}"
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
            "eplb_rebalance_num_iterations": _EXPERTS_STAY,
            "eplb_rebalance_layers_per_chunk": _EXPERTS_STAY,
            "eplb_min_rebalancing_utilization_threshold": _EXPERTS_STAY,
            "expert_distribution_recorder_buffer_size": "a record sums all of its steps",
            "ep_dispatch_algorithm": "a token's position chooses among an expert's copies",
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
                f"--enable-eplb only counts tokens: {_EXPERTS_STAY}. To balance them, save the "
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
