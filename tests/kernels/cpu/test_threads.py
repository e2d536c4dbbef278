from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from baton_kernels import TokenMap
from baton_kernels.cpu import CpuOps
from tests.kernels.cpu.operands import Sequences
from tests.support.waiting import wait_for


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("shared", [False, True])
def test_python_threads_do_not_disturb_each_other(shared):
    source, inputs = torch.randn(300, 200), torch.randn(8, 9, 200)
    common = CpuOps(torch.float32, threads=3)
    matrix = common.pack(source)

    def work(x):
        ops = common if shared else CpuOps(torch.float32)
        return [ops.rms_norm(ops.linear(x, matrix), source[:, 0].clone(), 0.1) for _ in range(100)]

    expected = [work(x)[0] for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for results, wanted in zip(pool.map(work, inputs), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)


def test_helpers_sleep_when_idle_and_end_with_their_ops():
    before = thread_ids()
    ops = CpuOps(torch.float32, threads=3)
    helpers = thread_ids() - before
    assert len(helpers) == 2

    matrix = ops.pack(torch.ones(512, 64))
    for _ in range(3):
        assert (ops.linear(torch.ones(4, 64), matrix) == 64).all()
        assert wait_for(
            lambda: all(psutil.Process(id).status() == psutil.STATUS_SLEEPING for id in helpers)
        )
    del ops
    assert wait_for(lambda: not helpers & thread_ids())


def test_an_error_in_any_thread_reaches_the_caller_and_leaves_the_pool_usable():
    ops, sequences = CpuOps(torch.float32, threads=3), Sequences([1], 1)
    cache, queries = sequences.random_cache(1, 4, torch.float32), torch.ones(64, 1, 4)
    zeros = torch.zeros(64, dtype=torch.int32)
    arguments = queries, queries, cache, cache, TokenMap(zeros, zeros, sequences.table)
    selected = torch.full((64, 4096), -1, dtype=torch.int32)
    selected[:, 0] = 0
    expected = ops.latent_attention(*arguments, None, 1.0)
    for row in range(64):
        selected[row, 0] = 1
        with pytest.raises(ValueError, match=f"row {row} does not"):
            ops.latent_attention(*arguments, selected, 1.0)
        selected[row, 0] = 0
        assert torch.equal(ops.latent_attention(*arguments, selected, 1.0), expected)
