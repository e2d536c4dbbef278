"""The same tests run on a GPU if there is one, and under Triton's interpreter if there is not."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_v32

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _quiet_numpy():
    """The interpreter computes masked-off lanes too, and NumPy would warn of their NaNs."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="session")
def compiler():
    from baton_kernels.gpu.compilation import Compiler

    with Compiler(processes=1) as compiler:
        yield compiler


@pytest.fixture(autouse=True)
def _compile_launches(request, monkeypatch):
    """The interpreter compiles nothing, so it would pass a kernel that no GPU could launch."""
    if not request.config.getoption("--compile-launches"):
        yield
        return
    from baton_kernels.gpu.target import Target
    from baton_kernels.gpu.variants import RecordingTarget

    recorded, launch = RecordingTarget.for_arch(90), Target.launch

    def record_and_launch(target, *args, **constants):
        recorded.launch(*args, **constants)
        launch(target, *args, **constants)

    monkeypatch.setattr(Target, "launch", record_and_launch)
    compiler = request.getfixturevalue("compiler")
    yield
    for future in compiler.submit(recorded.launches, 90):
        assert not future.result().excesses, future.result()


@pytest.fixture(scope="session")
def small_v32(tmp_path_factory):
    return write_v32(tmp_path_factory.mktemp("small_v32"), num_hidden_layers=2, index_topk=6)


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture
def _seeded_on_device(device):
    torch.manual_seed(0)
    with device:
        yield


@pytest.fixture
def exact(device, _seeded_on_device):
    from baton_kernels.gpu import TritonOps

    return TritonOps(torch.float32, device)


@pytest.fixture
def bf16(device, _seeded_on_device):
    from baton_kernels.gpu import TritonOps

    return TritonOps(torch.bfloat16, device)


@pytest.fixture(params=["exact", "bf16"])
def ops(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def reference(device):
    from baton_kernels import Ops

    return Ops(torch.float32, device)


@pytest.fixture
def _dot_that_treats_rows_alike(monkeypatch):
    """As a GPU's does. The interpreter calls BLAS, which rounds a row by its place in the tile."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_, a, b, total, *options):
        return TensorHandle((a.data[:, :, None] * b.data).sum(1) + total.data, total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
