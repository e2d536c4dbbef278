"""What holds for every op: it can be captured in a graph, and it can be timed."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton_cli.kernels import kernels, print_timings
from baton_core.errors import StartupError
from baton_kernels import Ops, PagedShape, TokenMap
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.benchmark import Limits, benchmark
from baton_kernels.gpu.indexer import SCORE_BYTES, index_scores_kernel
from baton_kernels.gpu.variants import RecordingTarget
from baton_kernels.workloads import TOY, Sizes, workloads


class Allocations(TorchDispatchMode):
    live = 0
    peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "empty" in op.name():
            self._add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self._add, -result.nbytes)
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def test_only_what_torch_does_in_a_kernel_or_two_is_left_to_the_reference():
    public = {name for name in dir(Ops) if callable(getattr(Ops, name)) and name[0] != "_"}
    computes_nothing = {"allocate_kv", "empty", "record", "sharing_weights"}
    assert public - computes_nothing - set(vars(TritonOps)) == {"add", "embed", "scale"}


def test_no_op_reads_a_tensor_on_the_host_and_every_grid_is_legal():
    """Meta tensors have no values, so reading one raises."""
    recorder, sizes = RecordingTarget.for_arch(90), Sizes(context=163840, prefill_tokens=131072)
    for workload in workloads(TritonOps(torch.bfloat16, "meta", recorder), sizes):
        recorder.launches.clear()
        workload.run()
        assert recorder.launches, workload.name
    for grid in (2**31,), (1, 2**16), (1, 1, 2**16):
        with pytest.raises(ValueError, match="CUDA would refuse the grid"):
            recorder.launch(index_scores_kernel, grid)


class GridRecorder(RecordingTarget):
    def launch(self, kernel, grid, *args, **constants):
        self.launches.append((kernel.fn.__name__, grid, constants))


def attention_launches(tokens, *, table_rows, sequence_count=None, pages=64, window=None):
    recorder = GridRecorder.for_arch(90)
    ops = TritonOps(torch.bfloat16, "meta", recorder)
    (cache,) = ops.allocate_kv(100, 64, [PagedShape(1, 128, torch.bfloat16)])
    queries = ops.empty((tokens, 4, 128), torch.bfloat16)
    ints = ops.empty((tokens,), torch.int32)
    token_map = TokenMap(ints, ints, ops.empty((table_rows, pages), torch.int32), sequence_count)
    ops.attention(queries, cache, cache, token_map, 1.0, window)
    if window is None:
        ops.select_keys(queries, ops.empty((tokens, 4), torch.float32), cache, token_map, 16)
    return recorder.launches


def test_grids_and_tiles_follow_the_sequence_count_and_not_the_table():
    compact = attention_launches(200, table_rows=2)
    assert attention_launches(200, table_rows=257, sequence_count=2) == compact
    assert attention_launches(200, table_rows=257) != compact


def test_the_grid_of_a_sliding_window_does_not_grow_with_the_context():
    short = attention_launches(1, table_rows=1, pages=2, window=128)
    assert attention_launches(1, table_rows=1, pages=2048, window=128) == short


def test_the_indexer_takes_bounded_memory_at_the_longest_context():
    sizes = replace(Sizes(), context=163840, prefill_tokens=16384)
    everything = workloads(TritonOps(torch.bfloat16, "meta", RecordingTarget.for_arch(90)), sizes)
    indexer = next(workload for workload in everything if workload.name == "indexer, prefill")
    with Allocations() as allocations:
        selected = indexer.run()
    assert SCORE_BYTES / 2 < allocations.peak - selected.nbytes <= SCORE_BYTES


@pytest.mark.gpu
def test_a_replayed_graph_gives_the_same_results(bf16):
    for workload in workloads(bf16, Sizes(context=4096, prefill_tokens=256, decode_sequences=4)):
        expected, graph = workload.run(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = workload.run()
        graph.replay()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=workload.name)


def test_the_benchmark_reports_every_workload(bf16, capsys):
    limits = Limits.measure(bf16.device, side=32)
    timings = list(benchmark(bf16, TOY, limits))
    print_timings("a device", limits, timings, as_json=True)
    rows = json.loads(capsys.readouterr().out)["timings"]
    assert [row["workload"] for row in rows] == [workload.name for workload in workloads(bf16, TOY)]
    linear = rows[0]  # 3 tokens, 128 inputs and 72 outputs
    assert linear["tflops"] * linear["microseconds"] * 1e6 == pytest.approx(2 * 3 * 128 * 72)
    print_timings("a device", limits, timings, as_json=False)
    assert "TFLOPS" in capsys.readouterr().out


def test_the_command_names_what_is_missing(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that it is put back
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="needs a CUDA GPU"):
        kernels(bench=True)
    with pytest.raises(StartupError, match="only with TRITON_INTERPRET=1"):
        TritonOps(torch.bfloat16, "cpu")
    monkeypatch.setattr("baton_cli.kernels.find_spec", lambda name: None)
    with pytest.raises(StartupError, match="needs Triton"):
        kernels()
