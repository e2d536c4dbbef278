"""From a peer's parallel flags to Baton's, in which --tp-size counts all of a worker's ranks."""

from baton_cli.peers.rules import Peer
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import boolean, count, index
from baton_core.network import LOOPBACK, join_address

_VLLM_MASTER_PORT = 29501


def resolve_layout(line: Translation, peer: Peer) -> None:
    """`peer` is the one whose line this seems to be. Refuses with a ValueError."""
    line.flag = line.layout.dp_flag
    _data_parallel(line, peer)
    if (cp_size := line.layout.prefill_cp_size) > 1:
        line.flag = "--prefill-context-parallel-size"
        line.values["tp_size"] = _tp_size(line) * cp_size
        line.set("attn_cp_size", cp_size)
        line.note(f"{cp_size} adds ranks: --tp-size {_tp_size(line)} --attn-cp-size {cp_size}")
    _nodes(line)


def _data_parallel(line: Translation, peer: Peer) -> None:
    layout = line.layout
    size = layout.dp_size
    splits_ranks = boolean(line.given("enable_dp_attention") or False)
    if layout.attn_dp_size > 1 and not (size and splits_ranks):
        line.flag = "--attn-dp-size"
        if (size or 1) > 1:
            raise ValueError(f"it excludes {layout.dp_flag}; for whole copies use --decode-workers")
        line.set("dp_size", layout.attn_dp_size)
        line.set("enable_dp_attention", True)
        line.implied.append("enable_dp_attention")
    elif size is None:
        return
    elif size == 1 or (splits_ranks and layout.dp_flag != "-dp"):
        line.set("dp_size", size)
    elif layout.dp_flag == "-dp" or (layout.dp_flag == "--data-parallel-size" and peer == "vLLM"):
        _vllm_replicas(line, size)
    else:
        _whole_copies(line, size)


def _vllm_replicas(line: Translation, size: int) -> None:
    each = _tp_size(line)
    line.values["tp_size"] = each * size
    line.set("dp_size", size)
    line.set("enable_dp_attention", True)
    line.note(
        f"{size} gives each replica {each} rank(s), as in vLLM: "
        f"--tp-size {each * size} --dp-size {size} --enable-dp-attention"
    )


def _whole_copies(line: Translation, size: int) -> None:
    if line.role or line.command in ("prefill", "decode"):
        raise ValueError(
            f"without --enable-dp-attention it means {size} whole copies, and this command runs "
            "one worker; start a worker for each copy"
        )
    if count(line.values.get("decode_workers", size)) != size:
        raise ValueError("without --enable-dp-attention it is --decode-workers, which differs")
    line.set("dp_size", 1)
    line.set("decode_workers", size)
    line.implied.append("decode_workers")
    line.note(
        f"{size} without --enable-dp-attention means whole copies of the model, as in SGLang: "
        f"--decode-workers {size}, each with {_tp_size(line)} rank(s)"
    )


def _nodes(line: Translation) -> None:
    layout = line.layout
    if layout.local_dp_size and "nnodes" not in line.values:
        line.flag = "--data-parallel-size-local"
        nnodes, rest = divmod(layout.dp_size or 1, layout.local_dp_size)
        if rest:
            raise ValueError("every node runs as many ranks, so it must divide the replicas")
        line.set("nnodes", nnodes)
    if layout.first_dp_rank and "node_rank" not in line.values:
        line.flag = "--data-parallel-start-rank"
        if not layout.local_dp_size or layout.first_dp_rank % layout.local_dp_size:
            raise ValueError("it must be a multiple of --data-parallel-size-local")
        line.set("node_rank", layout.first_dp_rank // layout.local_dp_size)
    # On one node an address would only take the workers off loopback.
    has_address = layout.host or layout.port
    if has_address and "dist_init_addr" not in line.values and count(line.given("nnodes") or 1) > 1:
        line.flag = "--master-addr"
        address = join_address(layout.host or LOOPBACK, layout.port or _VLLM_MASTER_PORT)
        line.set("dist_init_addr", address)
    if layout.is_headless and not index(line.given("node_rank") or 0):
        line.flag = "--headless"
        raise ValueError("node 0 serves the API; give --node-rank, or run baton decode alone")


def _tp_size(line: Translation) -> int:
    return count(line.given("tp_size") or 1)
