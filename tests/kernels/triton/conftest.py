"""The same tests run on a GPU if there is one, and under Triton's interpreter if there is not."""

import numpy as np
import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _quiet_numpy():
    """The interpreter computes masked-off lanes too, and NumPy would warn of their NaNs."""
    with np.errstate(all="ignore"):
        yield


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
