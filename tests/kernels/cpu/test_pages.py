import pytest
import torch

from baton_kernels.cpu import CpuOps


@pytest.mark.parametrize("count", [0, 1, 200])
@pytest.mark.parametrize("heads", [slice(0, 4), slice(1, 3)])
def test_pages_move_as_in_the_reference(reference, count, heads):
    source, target = torch.randint(256, (2, 300, 4, 16, 33), dtype=torch.uint8)
    from_pages, to_pages = torch.rand(2, 300).argsort()[:, :count].int()
    results = []
    for ops in (CpuOps(torch.float32, threads=2), reference):
        buffer, landed = torch.zeros_like(source[:count, heads]), target.clone()
        ops.copy_pages([source[:, heads]], from_pages, buffer.view(-1), gather=True)
        ops.copy_pages([landed[:, heads]], to_pages, buffer.view(-1), gather=False)
        results.append((buffer, landed))
    torch.testing.assert_close(*results)
