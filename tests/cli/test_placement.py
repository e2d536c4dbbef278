from itertools import product

import pytest

from baton_cli import launcher
from baton_cli.nodes import assign_nodes
from baton_cli.placement import check_devices, colocated, declare_sharing, describe, place
from baton_core.errors import StartupError
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.shared_gpu import workers_on_gpu


def test_the_owner_of_one_8_gpu_node_is_told_what_to_add():
    with pytest.raises(StartupError, match=r"needs 16 GPU.*there are 8.*--prefill-workers 0"):
        check_devices(Settings.load(tp_size=8), gpus=8)
    check_devices(Settings.load(tp_size=8, prefill_workers=0), gpus=8)


def test_asking_for_cuda_without_a_gpu_is_refused():
    with pytest.raises(StartupError, match="there are 0"):
        check_devices(Settings.load(device="cuda"), gpus=0)


def test_workers_get_their_own_gpus():
    settings = Settings.load(prefill_tp_size=4, decode_tp_size=2, decode_workers=2, base_gpu_id=1)
    placed = [(own.base_gpu_id, own.mem_fraction_static) for _, own in place(settings, gpus=8)]
    assert placed == [(1, 0.85), (5, 0.85), (7, 0.85)]


def test_one_gpu_is_shared_and_the_launcher_says_so():
    settings = Settings.load(mem_fraction_static=0.8)
    check_devices(settings, gpus=1)
    placed = [
        (own.device, own.base_gpu_id, own.mem_fraction_static) for _, own in place(settings, 1)
    ]
    assert placed == [("cuda", 0, 0.4)] * 2
    assert "through host memory" in describe(settings, gpus=1)[-1]


def test_only_the_gateway_listens_on_the_public_host():
    assert {own.host for _, own in place(Settings.load(host="0.0.0.0"), 0)} == {"127.0.0.1"}


def test_gpu_flags_are_noticed_only_on_a_cpu():
    settings = Settings.load(cuda_graph_max_bs=75)
    assert settings.notices(on_gpu=True) == []
    (notice,) = settings.notices(on_gpu=False)
    assert notice.startswith("--cuda-graph-max-bs has no effect")


def on_nodes(nnodes, **flags):
    return Settings.load(nnodes=nnodes, dist_init_addr="127.0.0.1:5000", **flags)


@pytest.mark.parametrize(
    ("nnodes", "flags", "nodes"),
    [
        (2, {"tp_size": 8}, [(1,), (0,)]),
        (2, {}, [(1,), (0,)]),
        (2, {"tp_size": 16, "prefill_workers": 0}, [(0, 1)]),
        (4, {"tp_size": 16}, [(2, 3), (0, 1)]),
        (3, {"prefill_tp_size": 8, "decode_tp_size": 16}, [(2,), (0, 1)]),
        (2, {"tp_size": 4, "prefill_workers": 2, "decode_workers": 2}, [(1,), (1,), (0,), (0,)]),
        (2, {"tp_size": 8, "decode_workers": 2}, [(0, 1), (0,), (1,)]),
        (2, {"prefill_tp_size": 4, "decode_tp_size": 8}, [(0, 1), (0, 1)]),
        (
            2,
            {"tp_size": 4, "prefill_workers": 4, "decode_tp_size": 6, "decode_workers": 2},
            [(0,), (1,), (0,), (1,), (0,), (1,)],
        ),
    ],
)
def test_a_worker_spans_nodes_only_when_it_must(nnodes, flags, nodes):
    assert [worker.nodes for worker in assign_nodes(on_nodes(nnodes, **flags))] == nodes


def test_every_mesh_that_divides_by_rank_still_takes_the_same_gpus_of_each_node():
    for nnodes, prefill, decode, workers in product((2, 3, 4), (1, 3), (1, 2), (0, 1, 3)):
        sizes = {"prefill_tp_size": prefill * nnodes, "decode_tp_size": decode * nnodes}
        settings = on_nodes(nnodes, prefill_workers=workers, **sizes)
        gpus = workers * prefill + decode
        for node in range(nnodes):
            used = [
                own.base_gpu_id + rank
                for role, own in place(settings.changed(node_rank=node), gpus)
                for rank in range(own.layout(role).ranks // own.nnodes)
            ]
            assert used == list(range(gpus))


def test_a_node_with_nothing_to_run_is_refused():
    with pytest.raises(StartupError, match=r"1 \+ 1 ranks cannot be spread evenly over --nnodes 3"):
        assign_nodes(on_nodes(3))


def test_a_worker_counts_only_its_own_nodes_and_meets_on_the_first():
    addresses = {0: "10.0.0.2:7000", 1: "127.0.0.1:7001"}

    def placed(nnodes, node, **flags):
        [(role, own)] = place(on_nodes(nnodes, node_rank=node, **flags), 8, addresses)
        return role, own.nnodes, own.node_rank, own.dist_init_addr

    assert placed(2, 1, tp_size=8) == ("prefill", 1, 0, None)
    assert placed(2, 1, tp_size=16, prefill_workers=0) == ("decode", 2, 1, "127.0.0.1:5000")
    assert placed(4, 1, tp_size=16) == ("decode", 2, 1, "127.0.0.1:5002")
    assert placed(4, 3, tp_size=16) == ("prefill", 2, 1, "10.0.0.2:5001")


def test_workers_that_share_a_gpu_are_told_so(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    declare_sharing(Settings.load(decode_workers=2), gpus=1)
    assert workers_on_gpu() == 3
    declare_sharing(Settings.load(decode_workers=2), gpus=4)
    assert workers_on_gpu() == 1


def test_nodes_with_one_gpu_each_share_it_between_workers_that_span_them():
    settings = on_nodes(2, tp_size=2)
    check_devices(settings, gpus=1)
    assert [own.nnodes for _, own in place(settings, gpus=1)] == [2, 2]
    assert [own.nnodes for _, own in place(settings, gpus=2)] == [1]


@pytest.mark.parametrize(
    ("nnodes", "gpus", "flags", "is_colocated"),
    [
        (1, 8, {"tp_size": 8}, True),
        (1, 8, {"tp_size": 4, "decode_workers": 2}, True),
        (2, 8, {"tp_size": 16}, True),
        (2, 4, {"tp_size": 8}, True),
        (1, 16, {"tp_size": 8}, False),
        (2, 8, {"tp_size": 8}, False),
        (1, 8, {"tp_size": 8, "prefill_workers": 1}, False),
        (1, 4, {"tp_size": 8}, False),  # which would not help
        (1, 0, {"tp_size": 8}, False),
        (1, 1, {}, False),  # they share it
        (2, 3, {"prefill_tp_size": 3, "decode_tp_size": 4}, False),  # node 0 may have 4
        (1, 8, {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "attn_cp_size": 8}, False),
    ],
)
def test_every_node_colocates_if_only_that_makes_room(nnodes, gpus, flags, is_colocated):
    for node in range(nnodes):
        alone = colocated(on_nodes(nnodes, node_rank=node, **flags), gpus)
        assert (alone is not None) == is_colocated
        if alone:
            check_devices(alone, gpus)
            assert set(alone.roles) == {"decode"}


async def test_serve_colocates_on_eight_gpus_and_says_so(monkeypatch, caplog):
    def stop_before_loading(settings, gpus):
        [(role, own)] = place(settings, gpus)
        raise StartupError(f"{role}, with {own.as_environment()['BATON_PREFILL_WORKERS']} prefill")

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(launcher, "count_gpus", lambda settings: 8)
    monkeypatch.setattr(launcher, "_fetch_model", stop_before_loading)
    with pytest.raises(StartupError, match="decode, with 0 prefill"):
        await launcher.serve(Settings.load(tp_size=8, port=0), Drain(0))
    assert "need 16 GPUs and there are 8, so prefill and decode are colocated" in caplog.text
