"""Ranks, nodes and experts. `baton_cli.peers.layout` puts the layout's flags together."""

from collections.abc import Callable
from typing import Any

from baton_cli.peers.rules import Apply, Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import count, index, json_object, note_rest, sets
from baton_core.settings.experts import EXPERTS_STAY


def _layout(name: str, read: Callable[[Any], Any]) -> Apply:
    return lambda line, value: setattr(line.layout, name, read(value))


def _dp_size(line: Translation, text: str) -> None:
    line.layout.dp_size = count(text)
    line.layout.dp_flag = line.flag


def _attn_cp_size(line: Translation, text: str) -> None:
    line.layout.prefill_cp_size = 1  # the later flag wins
    line.set("attn_cp_size", text)


def _local_replicas(text: str) -> int:
    if not index(text):
        raise ValueError("for a node that only serves the API, run baton gateway")
    return count(text)


def _eplb_config(line: Translation, text: str) -> None:
    config = json_object(text)
    if "num_redundant_experts" in config:
        line.set("ep_num_redundant_experts", config.pop("num_redundant_experts"))
    note_rest(line, config, EXPERTS_STAY)


TOPIC = Topic(
    "Parallelism",
    [
        Same("The same.", sglang="--device= --base-gpu-id= --enable-dp-attention"),
        Translated(
            "--tp-size. vLLM counts the ranks of one data-parallel replica, and Baton those of "
            "all.",
            sets("tp_size"),
            sglang="--tp-size= --tensor-parallel-size=",
            vllm="--tensor-parallel-size= -tp=",
        ),
        Translated(
            "With --enable-dp-attention, the same. Without it, SGLang's flag means whole copies, "
            "which are --decode-workers, and vLLM's multiplies --tp-size and turns data-parallel "
            "attention on.",
            _dp_size,
            sglang="--dp-size= --data-parallel-size=",
            vllm="--data-parallel-size= -dp=",
        ),
        Translated(
            "--dp-size with --enable-dp-attention.",
            _layout("attn_dp_size", count),
            sglang="--attn-dp-size= --attention-data-parallel-size=",
        ),
        Translated(
            "--attn-cp-size.",
            _attn_cp_size,
            sglang="--attn-cp-size= --attention-context-parallel-size=",
        ),
        Translated(
            "--enable-nsa-prefill-context-parallel.",
            sets("enable_nsa_prefill_context_parallel"),
            sglang="""
                --enable-nsa-prefill-context-parallel --enable-prefill-cp
                --enable-dsa-prefill-context-parallel --enable-prefill-context-parallel
            """,
        ),
        Translated(
            "--attn-cp-size, with --tp-size multiplied by it.",
            _layout("prefill_cp_size", count),
            vllm="--prefill-context-parallel-size= -pcp=",
        ),
        Translated(
            "--nnodes. For a whole mesh, it counts the nodes of all the workers.",
            sets("nnodes"),
            sglang="--nnodes=",
            vllm="--nnodes= -n=",
        ),
        Translated(
            "--node-rank.", sets("node_rank"), sglang="--node-rank=", vllm="--node-rank= -r="
        ),
        Translated(
            "--dist-init-addr.",
            sets("dist_init_addr"),
            sglang="--dist-init-addr= --nccl-init-addr=",
        ),
        Translated(
            "The host of --dist-init-addr.",
            _layout("host", str),
            vllm="--master-addr= --data-parallel-address= -dpa=",
        ),
        Translated(
            "The port of --dist-init-addr, which is otherwise 29501.",
            _layout("port", count),
            vllm="--master-port= --data-parallel-rpc-port= -dpp=",
        ),
        Translated(
            "--nnodes is the number of replicas divided by it.",
            _layout("local_dp_size", _local_replicas),
            vllm="--data-parallel-size-local= -dpl=",
        ),
        Translated(
            "--node-rank is this divided by the replicas on a node.",
            _layout("first_dp_rank", index),
            vllm="--data-parallel-start-rank= -dpr=",
        ),
        Translated(
            "Accepted on every node but node 0, which alone serves the API.",
            _layout("is_headless", bool),
            vllm="--headless",
        ),
        Same(
            "The same, but counts and placements are JSON, and the recorder's modes are stat and "
            "stat_approx.",
            sglang="""
                --ep-num-redundant-experts= --init-expert-location=
                --expert-distribution-recorder-mode= --enable-expert-distribution-metrics
            """,
        ),
        Same(
            "It counts the tokens of each expert. Balancing takes a restart from those counts.",
            sglang="--enable-eplb",
            vllm="--enable-eplb",
        ),
        Translated(
            "Unless it is off, --enable-expert-distribution-metrics.",
            sets("enable_expert_distribution_metrics", lambda mode: mode != "off"),
            sglang="--expert-balancedness-report-mode=",
        ),
        Translated(
            "Its num_redundant_experts is --ep-num-redundant-experts.",
            _eplb_config,
            vllm="--eplb-config=",
        ),
        Unneeded(
            "experts are always sharded over all of a worker's ranks",
            sglang="""
                --ep-size= --expert-parallel-size= --ep= --moe-dp-size= --moe-data-parallel-size=
                --enable-ep-moe
            """,
            vllm="--enable-expert-parallel -ep",
        ),
        Unneeded(
            "Baton has its own exchange of tokens between experts",
            sglang="""
                --moe-a2a-backend= --deepep-config= --deepep-dispatcher-output-dtype= --deepep-mode=
                --deepep-v2-mode= --fuseep-mode= --flashinfer-a2a-dispatch-type=
                --moe-ascend-ops-config= --enable-waterfill --enable-deepep-moe
            """,
            vllm="--all2all-backend=",
        ),
        Unneeded(
            EXPERTS_STAY,
            sglang="""
                --eplb-rebalance-layers-per-chunk= --eplb-rebalance-num-iterations=
                --eplb-min-rebalancing-utilization-threshold= --elastic-ep-scale-timeout=
                --elastic-ep-retiree-lifecycle= --elastic-ep-reuse-cuda-graph
                --elastic-ep-initial-size= --max-ep-size= --enable-elastic-expert-backup
            """,
            vllm="--elastic-ep-max-dp-size=",
        ),
        Unneeded(
            "there is one placement algorithm",
            sglang="--eplb-algorithm=",
            vllm="--expert-placement-strategy=",
        ),
        Unneeded(
            "a token's position chooses among an expert's copies", sglang="--ep-dispatch-algorithm="
        ),
        Unneeded(
            "a record sums all of its steps", sglang="--expert-distribution-recorder-buffer-size="
        ),
        Unneeded(
            "the layout decides how dense layers, shared experts and the head are sharded",
            sglang="""
                --moe-dense-tp-size= --enable-dp-lm-head --enable-tp-lm-head-all-to-all
                --lm-head-vp-size= --enable-attn-tp-input-scattered --enable-shared-experts-attn-tp
                --shared-experts-tp-size= --shared-experts-dwdp-size= --enable-dense-mlp-attn-tp
                --dense-dwdp-size= --kda-dwdp-size= --enable-layernorm-sp --layernorm-sp-min-tokens=
                --enable-megamoe-for-layernorm-sp --disable-attn-tp-gather
                --enable-cp-decode-attn-tp
            """,
            vllm="--enable-hc-sp --enable-batch-sharded-sampling",
        ),
        Unneeded(
            "context parallelism splits a prompt round-robin, and each rank keeps all of its KV "
            "cache",
            sglang="""
                --cp-strategy= --cp-kv-layout= --enable-dsa-cache-layer-split
                --enable-kv-cache-sharding --dcp-comm-backend= --dcp-replicate-q-proj
                --nsa-prefill-cp-mode= --dsa-prefill-cp-mode= --prefill-cp-mode=
            """,
            vllm="""
                --dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size=
                --cp-kv-cache-interleave-size=
            """,
        ),
        Unneeded(
            "there is no pipeline parallelism",
            sglang="""
                --pp-max-micro-batch-size= --pp-async-batch-depth= --enable-dynamic-chunking
                --disaggregation-prefill-pp=
            """,
            vllm="--pp-microbatch-min-tokens=",
        ),
        Unneeded(
            "Baton starts and connects its own ranks, on several nodes with --nnodes",
            sglang="""
                --use-ray --nccl-port= --dist-timeout= --enable-dp-attention-local-control-broadcast
                --enable-p2p-check
            """,
            vllm="""
                --distributed-executor-backend= --data-parallel-backend= -dpb=
                --ray-workers-use-nsight --distributed-timeout-seconds=
                --cpu-distributed-timeout-seconds=
                --data-parallel-coordinator-startup-timeout-seconds=
                --data-parallel-supervisor-port= --dp-supervisor-probe-failure-threshold=
                --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s=
                --dp-sync-interval= --disable-nccl-for-dp-synchronization
                --headless-client-handshake-address=
            """,
        ),
        Unneeded(
            "a lost worker is always restarted, and its replies move to another",
            vllm="--enable-fault-tolerance --fault-tolerance-config=",
        ),
        Unneeded(
            "Baton does not bind ranks to NUMA nodes, which numactl can do",
            sglang="--numa-node+",
            vllm="--numa-bind --numa-bind-cpus+ --numa-bind-nodes+",
        ),
        Refused(
            "there is no pipeline parallelism; multiply --tp-size by this number instead",
            sglang="--pp-size=1 --pipeline-parallel-size=1",
            vllm="--pipeline-parallel-size=1 -pp=1",
        ),
        Refused(
            "a request's KV cache is not split over ranks, nor are experts fetched from others; "
            "use --dp-size with --enable-dp-attention",
            sglang="--dcp-size=1 --decode-context-parallel-size=1 --dwdp-size=1",
            vllm="--decode-context-parallel-size=1 -dcp=1",
        ),
        Refused(
            "one gateway balances all the replicas; give --nnodes and --node-rank, and send "
            "requests to node 0",
            vllm="""
                --data-parallel-rank= -dpn= --data-parallel-hybrid-lb -dph
                --data-parallel-external-lb -dpe --data-parallel-multi-port-external-lb -dpm
            """,
        ),
        Refused(
            "a worker's ranks are fixed; start or stop whole workers instead",
            sglang="""
                --elastic-ep-backend=none --elastic-ep-join-mode= --elastic-ep-join-rank-offset=0
                --gated-launch-port=
            """,
            vllm="--enable-elastic-ep",
        ),
        Refused(
            "choose the GPUs with CUDA_VISIBLE_DEVICES",
            sglang="--gpu-id-step=1",
            vllm="--device-ids=",
        ),
    ],
)
