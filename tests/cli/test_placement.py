import pytest

from baton_cli.placement import check_devices, describe, place
from baton_core.errors import StartupError
from baton_core.settings import Settings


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
