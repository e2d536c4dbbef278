"""Kernels, collectives, CUDA graphs and compilation."""

from typing import Any

from baton_cli.peers.rules import Refused, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import count, json_object, nested, note_rest, sets

_OWN_KERNELS = "Baton chooses among its own kernels"
_GRAPHS = "Baton captures decode steps as whole CUDA graphs, and does not use torch.compile"
# The values of vLLM's attention config that leave the results as they are.
_EXACT_ATTENTION: dict[str, tuple[object, ...]] = {
    "use_fp4_indexer_cache": (False,),
    "indexer_kv_dtype": ("auto", "fp8"),
    "indexer_logits_dtype": ("auto", "float32"),
    "use_non_causal": (False,),
    "hisparse_config": (),
}


def _largest(sizes: Any) -> int:
    if not (isinstance(sizes, list) and sizes):
        raise ValueError("give a list of sizes")
    return max(map(count, sizes))


def _graph_tokens(line: Translation, text: object) -> None:
    """vLLM counts a graph's tokens, and Baton its requests."""
    tokens = count(text)
    line.derive("cuda_graph_max_bs", lambda settings: tokens // (settings.draft_length + 1) or 1)


def _graph_config(line: Translation, text: str) -> None:
    phases = json_object(text)
    decode = nested(phases, "decode")
    if "backend" in decode:
        line.set("disable_cuda_graph", decode.pop("backend") == "disabled")
    if "bs" in decode:
        line.set("cuda_graph_max_bs", _largest(decode.pop("bs")))
    if "max_bs" in decode:
        line.set("cuda_graph_max_bs", decode.pop("max_bs"))
    phases.pop("decode", None)
    note_rest(line, phases | decode, _GRAPHS)


def _compilation_config(line: Translation, text: str) -> None:
    config = {"mode": text} if text.isdecimal() else json_object(text)
    if str(config.get("cudagraph_mode", "")).upper() in ("NONE", "0"):
        del config["cudagraph_mode"]
        line.set("disable_cuda_graph", True)
    if sizes := config.pop("cudagraph_capture_sizes", None):
        _graph_tokens(line, _largest(sizes))
    if size := config.pop("max_cudagraph_capture_size", None):
        _graph_tokens(line, size)
    note_rest(line, config, _GRAPHS)


def _attention_config(line: Translation, text: str) -> None:
    config = json_object(text)
    stated = [key for key in config if key in _EXACT_ATTENTION]
    if inexact := [key for key in stated if config[key] not in _EXACT_ATTENTION[key]]:
        raise ValueError(f"Baton's attention has no such variant; drop {', '.join(inexact)}")
    note_rest(line, config, _OWN_KERNELS)


TOPIC = Topic(
    "Kernels and CUDA graphs",
    [
        Translated(
            "--disable-cuda-graph.",
            sets("disable_cuda_graph"),
            sglang="--disable-cuda-graph --disable-decode-cuda-graph",
            vllm="--enforce-eager",
        ),
        Translated(
            "disabled is --disable-cuda-graph.",
            sets("disable_cuda_graph", lambda backend: backend == "disabled"),
            sglang="--cuda-graph-backend-decode=",
        ),
        Translated(
            "--cuda-graph-max-bs.",
            sets("cuda_graph_max_bs"),
            sglang="--cuda-graph-max-bs= --cuda-graph-max-bs-decode=",
        ),
        Translated(
            "The largest is --cuda-graph-max-bs.",
            sets("cuda_graph_max_bs", _largest),
            sglang="--cuda-graph-bs+ --cuda-graph-bs-decode+",
        ),
        Translated(
            "--cuda-graph-max-bs is this divided by the tokens that a request has in a step.",
            _graph_tokens,
            vllm="--max-cudagraph-capture-size=",
        ),
        Translated(
            "The largest, in tokens, gives --cuda-graph-max-bs.",
            lambda line, sizes: _graph_tokens(line, _largest(sizes)),
            vllm="--cudagraph-capture-sizes+ --cuda-graph-sizes+",
        ),
        Translated(
            "Its decode phase gives --disable-cuda-graph and --cuda-graph-max-bs.",
            _graph_config,
            sglang="--cuda-graph-config=",
        ),
        Translated(
            "Its CUDA graph mode and sizes give --disable-cuda-graph and --cuda-graph-max-bs.",
            _compilation_config,
            vllm="--compilation-config= -cc=",
        ),
        Translated(
            "Keys that choose a kernel are accepted. Those that change the indexer's precision or "
            "what is attended to are refused.",
            _attention_config,
            vllm="--attention-config= -ac=",
        ),
        Translated(
            "--deterministic.", sets("deterministic"), sglang="--enable-deterministic-inference"
        ),
        Unneeded(
            _OWN_KERNELS,
            sglang="""
                --attention-backend= --decode-attention-backend= --prefill-attention-backend=
                --nsa-decode-backend= --nsa-prefill-backend= --dsa-decode-backend=
                --dsa-paged-mqa-logits-backend= --dsa-prefill-backend= --dsa-topk-backend=
                --dsa-triton-union= --dsv4-attn-backend= --dsv4-prefill-backend=
                --enable-dsa-fused-indexer --sampling-backend= --fp8-gemm-backend=
                --fp4-gemm-backend= --bf16-gemm-backend= --moe-runner-backend= --monokernel-backend=
                --enable-nvidia-megakernel --enable-amd-monokernel --enable-lean-attention
                --enable-flashmla-prefill-token-packing --disable-flashinfer-autotune
                --enable-flashinfer-autotune --flashinfer-autotune-skip-ops+
                --flashinfer-mla-disable-ragged --flashinfer-mxfp4-moe-precision=
                --disable-flashinfer-cutlass-moe-fp4-allgather --triton-attention-num-kv-splits=
                --triton-attention-reduce-in-fp32 --triton-attention-split-tile-size=
                --enable-fused-qk-norm-rope --disable-shared-experts-fusion
                --enforce-shared-experts-fusion --enable-tf32-matmul --mlx-enable-sampling
                --enable-flashinfer-mla
            """,
            vllm="""
                --attention-backend= --moe-backend= --linear-backend= --sparse-indexer-topk-backend=
                --kernel-config= --ir-op-priority= --monokernel --enable-flashinfer-autotune
                --use-fp64-gumbel --disable-cascade-attn
            """,
        ),
        Unneeded(
            "ranks communicate by NCCL or gloo, as --collectives says",
            sglang="""
                --enable-nccl-nvls --enable-symm-mem --disable-custom-all-reduce --enable-mscclpp
                --enable-torch-symm-mem --pre-warm-nccl --boundary-reduction=
                --disable-aiter-allreduce-fusion-in-decode
                --disable-aiter-allreduce-fusion-in-prefill --enable-aiter-allreduce-fusion
                --enable-flashinfer-allreduce-fusion --enable-rocm-allreduce-fusion
                --enforce-disable-flashinfer-allreduce-fusion --flashinfer-allreduce-fusion-backend=
                --enable-fused-moe-sum-all-reduce
            """,
            vllm="--disable-custom-all-reduce",
        ),
        Unneeded(
            "a step is not split into micro-batches",
            sglang="""
                --enable-two-batch-overlap --enable-single-batch-overlap
                --tbo-token-distribution-threshold=
            """,
            vllm="""
                --enable-dbo --dbo-decode-token-threshold= --dbo-prefill-token-threshold=
                --dbo-schedule= --ubatch-size=
            """,
        ),
        Unneeded(
            _GRAPHS,
            sglang="""
                --cuda-graph-backend-prefill= --cuda-graph-bs-prefill+ --cuda-graph-max-bs-prefill=
                --cuda-graph-max-seq-len-prefill= --cuda-graph-persistence=
                --cuda-graph-persistence-config= --cuda-graph-prefill-max-context= --context-bucket=
                --disable-prefill-cuda-graph --disable-cuda-graph-padding
                --enable-profile-cuda-graph --enable-cudagraph-gc --debug-cuda-graph
                --enable-piecewise-cuda-graph --piecewise-cuda-graph-compiler=
                --piecewise-cuda-graph-max-tokens= --piecewise-cuda-graph-tokens=
                --enable-torch-compile --enable-torch-compile-debug-mode --torch-compile-max-bs=
                --disable-piecewise-cuda-graph
            """,
            vllm="--optimization-level= --max-seq-len-to-capture=",
        ),
        Unneeded(
            "a worker on GPUs always warms up before it serves",
            sglang="--skip-server-warmup --warmups=",
        ),
        Unneeded("a request whose logits are NaN always fails", sglang="--enable-nan-detection"),
        Refused(
            "Baton does not have this approximation; drop the flag for the model's own answers",
            sglang="""
                --enable-quant-communications --enable-w4a4-mxfp4-megamoe --enable-flashindexer
                --enable-double-sparsity --training-free-loop=
            """,
        ),
        Unneeded(
            "it tunes double sparsity, which is not in use",
            sglang="""
                --ds-channel-config-path= --ds-heavy-channel-num= --ds-heavy-channel-type=
                --ds-heavy-token-num= --ds-sparse-decode-threshold=
            """,
        ),
        Refused(
            "Baton does not match a trainer's kernels; use --deterministic for the same logits in "
            "any batch",
            sglang="--rl-on-policy-target=",
        ),
        Refused("it configures another platform's plug-in; drop it", vllm="--additional-config="),
    ],
)
