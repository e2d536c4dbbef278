"""Decode and verify steps padded to fixed shapes, which a GPU replays as CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

from baton_core.settings import Settings
from baton_engine.distributed.devices import upload
from baton_engine.scheduling.plan import Segment, StepPlan
from baton_engine.step.inputs import Forward, StepInputs, StepShape
from baton_engine.step.passes import Passes, SampleOutput

T = TypeVar("T")


class GraphRunner:
    """For `size` segments of `width` tokens in every replica.

    Padding writes only to the spare page, which no request's segment reads: it may hold NaN.
    It is two graphs, so that penalties and grammars can change the logits between them.
    """

    def __init__(
        self, passes: Passes, size: int, width: int, positions: int, capturer: "GraphCapturer"
    ) -> None:
        self.size = size
        self.width = width
        self._filler = Segment(passes.requests.spare_row, [0], 0)
        replicas = passes.requests.topology.layout.dp_size
        shape = StepShape(
            tokens=[size * width] * replicas,
            samples=[size] * replicas,
            segments=size,
            longest=positions,
            carries=True,
            padded=True,
        )
        self._inputs = self._padded([]).map(lambda tensor: tensor.to(passes.model.ops.device))
        self._forward = capturer.capture(lambda: passes.forward(self._inputs, shape))
        self._latest = self._forward()
        self.sample: Callable[[], SampleOutput] = capturer.capture(
            lambda: passes.sample(self._inputs, shape, self._latest)
        )

    def forward(self, segments: list[Segment]) -> Forward:
        for fixed, new in zip(self._inputs.tensors, self._padded(segments).tensors, strict=True):
            fixed.copy_(upload(new, fixed.device))
        self._latest = self._forward()
        return self._latest

    def _padded(self, segments: list[Segment]) -> StepInputs:
        fillers = [self._filler] * (self.size - len(segments))
        return StepInputs.of(segments + fillers, self.width)


def find_graph(graphs: list[GraphRunner], plan: StepPlan) -> GraphRunner | None:
    """The smallest that can run the step, given graphs in rising order of size."""
    most = max(len(replica.segments) for replica in plan.replicas)
    graph = next((graph for graph in graphs if graph.size >= most), None)
    if graph and all(_decodes(each) for replica in plan.replicas for each in replica.segments):
        return graph
    return None


class GraphCapturer:
    """Captures functions of fixed tensors as CUDA graphs. Elsewhere, they are simply called."""

    def __init__(self, device: torch.device) -> None:
        # The graphs never run at once, so their temporaries can share memory.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        if self._pool is None:
            return function
        function()  # compiles kernels and connects communicators, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events, which the default mode would take for a fault.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = function()

        def replay() -> T:
            graph.replay()
            return outputs

        return replay


def graph_sizes(settings: Settings, max_running: int) -> tuple[int, ...]:
    """The batch sizes to capture, for a replica that runs that many requests."""
    return batch_sizes(min(settings.cuda_graph_max_bs or max_running, max_running))


def batch_sizes(largest: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: no step is more than a third padding."""
    sizes = {factor << power for power in range(largest.bit_length()) for factor in (1, 3)}
    return (*sorted(size for size in sizes if size < largest), largest)


def _decodes(segment: Segment) -> bool:
    return segment.next_token is None and len(segment.tokens) == segment.drafts + 1
