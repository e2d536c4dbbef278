"""One layout of each kind."""

from typing import NamedTuple

_CP = {"enable_nsa_prefill_context_parallel": True}
_DP = {"enable_dp_attention": True, "dp_size": 2}
_TWO_NODES = {"nnodes": 2, "dist_init_addr": "127.0.0.1:1"}  # threads do not meet there


class Layouts(NamedTuple):
    flags: dict
    # The ranks, DP size and CP size of the prefill worker, if there is one, and then of decode's.
    grids: list[tuple[int, int, int]]


NARROW_LAYOUTS = {
    "single": Layouts({}, [(1, 1, 1), (1, 1, 1)]),
    "tp": Layouts({"tp_size": 2}, [(2, 1, 1), (2, 1, 1)]),
    "cp": Layouts({"prefill_tp_size": 2, **_CP}, [(2, 1, 2), (1, 1, 1)]),
    "dp+ep": Layouts({"tp_size": 2, **_DP}, [(2, 2, 1), (2, 2, 1)]),
    "unequal": Layouts(
        {"prefill_tp_size": 4, "attn_cp_size": 2, "decode_tp_size": 2, **_DP},
        [(4, 1, 2), (2, 2, 1)],
    ),
    "colocated": Layouts({"prefill_workers": 0, "tp_size": 2, **_CP}, [(2, 1, 2)]),
    "two-nodes": Layouts({"prefill_workers": 0, "tp_size": 4, **_DP, **_TWO_NODES}, [(4, 2, 1)]),
    "row-parallel": Layouts({"tp_size": 2, "collectives": "fast"}, [(2, 1, 1), (2, 1, 1)]),
}
# In these two, one side has more ranks than any of the test models has KV heads.
LAYOUTS = NARROW_LAYOUTS | {
    "widening": Layouts({"prefill_tp_size": 2, "decode_tp_size": 8}, [(2, 1, 1), (8, 1, 1)]),
    "narrowing": Layouts({"prefill_tp_size": 8, "decode_tp_size": 4}, [(8, 1, 1), (4, 1, 1)]),
}
