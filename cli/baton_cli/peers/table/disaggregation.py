"""Prefill and decode as separate servers."""

from typing import Any

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.table.cache import offload
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import json_object, nested, sets, vllm_size
from baton_core.layout import Role

_HANDOFF_CONNECTORS = (
    *("NixlConnector", "NixlPullConnector", "NixlPushConnector"),
    *("MooncakeConnector", "MoRIIOConnector", "P2pNcclConnector"),
)
_OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


def _take_role(line: Translation, role: Role) -> None:
    if line.command == "gateway":
        line.note("has no effect: a gateway serves workers of both roles")
    elif line.command in ("prefill", "decode") and line.command != role:
        raise ValueError(f"it asks for a {role} worker, but the command is baton {line.command}")
    else:
        line.role = role
        line.note(
            f"makes this one {role} worker, with gRPC on --port. In place of the router, run "
            "baton gateway with --worker-addresses, or give every service --nats-url"
        )


def _mode(line: Translation, mode: str) -> None:
    if mode == "prefill":
        _take_role(line, "prefill")
    elif mode == "decode":
        _take_role(line, "decode")
    elif mode != "null":
        raise ValueError("give prefill, decode or null")


def _kv_transfer_config(line: Translation, text: str) -> None:
    if config := json_object(text):
        _connect(line, config)


def _connect(line: Translation, config: dict[str, Any]) -> None:
    connector = config.get("kv_connector")
    extra = nested(config, "kv_connector_extra_config")
    role = str(config.get("kv_role"))
    if connector == "MultiConnector" and isinstance(extra.get("connectors"), list):
        for each in extra["connectors"]:
            _connect(line, nested({"connector": each}, "connector"))
    elif connector in _OFFLOADING_CONNECTORS and "cpu_bytes_to_use" in extra:
        offload(line, vllm_size(str(extra["cpu_bytes_to_use"])))
    elif connector not in _HANDOFF_CONNECTORS:
        raise ValueError(
            f"this {connector} has no counterpart; for disaggregation run baton prefill and baton "
            "decode, and for a larger cache use --enable-hierarchical-cache"
        )
    elif role in _ROLES:
        _take_role(line, _ROLES[role])
    elif role == "kv_both":
        line.note("has no effect: kv_both names no role. baton prefill and baton decode run one")
    else:
        raise ValueError("kv_role must be kv_producer, kv_consumer or kv_both")


TOPIC = Topic(
    "Disaggregation",
    [
        Translated(
            "The command runs, plans or checks one worker of that role.",
            _mode,
            sglang="--disaggregation-mode=",
        ),
        Translated(
            "With NIXL, Mooncake, MoRI-IO or NCCL, kv_producer is one prefill worker and "
            "kv_consumer is one decode worker. An offloading connector's cpu_bytes_to_use sizes "
            "the host tier. Other connectors are refused.",
            _kv_transfer_config,
            vllm="--kv-transfer-config=",
        ),
        Same(
            "The same, but the decode worker listens on it, and not the prefill worker.",
            sglang="--disaggregation-bootstrap-port=",
        ),
        Translated(
            "--decode-tp-size.", sets("decode_tp_size"), sglang="--disaggregation-decode-tp="
        ),
        Unneeded(
            "the KV cache travels by NCCL between GPUs, and by gloo between CPUs",
            sglang="--disaggregation-transfer-backend=",
        ),
        Unneeded(
            "NCCL chooses the network devices, as its variable NCCL_IB_HCA says",
            sglang="--disaggregation-ib-device= --mooncake-ib-device=",
        ),
        Unneeded(
            "decode workers have the same prefix cache and tiers as prefill workers",
            sglang="""
                --disaggregation-decode-enable-radix-cache
                --disaggregation-decode-radix-cache-prompt-only
                --disaggregation-decode-enable-offload-kvcache
            """,
        ),
        Unneeded(
            "the two workers arrange each hand-off themselves",
            sglang="""
                --disaggregation-decode-allocation-policy= --disaggregation-decode-dp=
                --disaggregation-decode-extra-slots= --disaggregation-decode-first-token-stream=
                --disaggregation-decode-host-receive-threshold=
                --disaggregation-decode-polling-interval= --disaggregation-decode-retraction-backup=
                --disaggregation-max-top-logprobs-num= --num-reserved-decode-tokens=
                --optimistic-prefill-attempts=
            """,
            vllm="--max-num-inflight-kv-loads= --max-async-kv-loads-per-step=",
        ),
        Unneeded(
            "the gateway routes by the workers' own reports of their caches and loads",
            sglang="""
                --load-balance-method= --prefill-round-robin-balance --load-watch-interval=
                --load-snapshot-publish-interval= --load-publish-endpoint= --kv-events-config=
            """,
            vllm="--kv-events-config=",
        ),
        Unneeded(
            "a worker that has both roles mixes them in each batch",
            sglang="--enable-pdmux --pdmux-config-path= --sm-group-num=",
        ),
        Refused(
            "a worker keeps its role; drain it, and start one of the other role",
            sglang="--enable-pd-role-switch",
        ),
        Refused(
            "hand-offs have no checksum; drop the flag, and check a deployment with baton verify",
            sglang="--disaggregation-enable-kv-checksum",
        ),
    ],
)
