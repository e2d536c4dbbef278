"""Steps padded to fixed shapes, which a GPU replays as CUDA graphs.

A graph has rows as wide as a decode step with its drafts. A short prompt takes several rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from baton_core.settings import Settings
from baton_engine.distributed.devices import upload
from baton_engine.scheduling.plan import Segment, StepPlan
from baton_engine.step.inputs import Forward, Padding, StepInputs, StepShape
from baton_engine.step.passes import Passes, SampleOutput

T = TypeVar("T")

_PROMPT_ROOM = 256  # tokens; by default, any longer prompt goes to a prefill worker


class GraphRunner:
    """For steps that fit its padding in every replica.

    Padding writes only to the spare page, which no request's segment reads: it may hold NaN.
    It is two graphs, so that penalties and grammars can change the logits between them.
    """

    def __init__(
        self,
        passes: Passes,
        padding: Padding,
        positions: int,
        logits: Tensor,
        capturer: "GraphCapturer",
    ) -> None:
        """All graphs may share `logits`, which would otherwise be most of what each one keeps."""
        self.padding = padding
        replicas = passes.requests.topology.layout.dp_size
        shape = StepShape(
            tokens=[padding.rows * padding.width] * replicas,
            samples=[padding.samples] * replicas,
            segments=padding.rows,
            longest=positions,
            carries=True,
            padded=True,
        )
        empty = StepInputs.of([], padding)
        self._packed = empty.packed().to(passes.model.ops.device)
        inputs = empty.viewing(self._packed)

        def forward() -> Forward:
            result = passes.forward(inputs, shape)
            self._latest = replace(result, logits=logits[: len(result.logits)].copy_(result.logits))
            return self._latest

        self._forward = capturer.capture(forward)
        self.sample: Callable[[], SampleOutput] = capturer.capture(
            lambda: passes.sample(inputs, shape, self._latest)
        )

    def forward(self, segments: list[Segment]) -> Forward:
        inputs = StepInputs.of(segments, self.padding)
        self._packed.copy_(upload(inputs.packed(), self._packed.device))
        return self._forward()


def find_graph(graphs: list[GraphRunner], plan: StepPlan) -> GraphRunner | None:
    """The smallest that can run the step, given graphs of one width in rising order of size."""
    if not graphs:
        return None
    replicas = [replica.segments for replica in plan.replicas]
    rows = max(sum(map(graphs[0].padding.rows_for, own)) for own in replicas)
    samples = max(sum(each.next_token is None for each in own) for own in replicas)
    for graph in graphs:
        if graph.padding.rows >= rows and graph.padding.samples >= samples:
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

        replay()  # a capture computes nothing, and the next function may read these outputs
        return replay


def graph_sizes(settings: Settings, max_running: int) -> tuple[int, ...]:
    """The batch sizes to capture, for a replica that runs that many requests."""
    return batch_sizes(min(settings.cuda_graph_max_bs or max_running, max_running))


def batch_sizes(largest: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: no step is more than a third padding."""
    sizes = {factor << power for power in range(largest.bit_length()) for factor in (1, 3)}
    return (*sorted(size for size in sizes if size < largest), largest)


def prompt_room(chunk_size: int) -> int:
    """How many prompt tokens fit in a graph beside its largest batch."""
    return min(chunk_size, _PROMPT_ROOM)


def paddings(sizes: tuple[int, ...], width: int, chunk_size: int, spare_row: int) -> list[Padding]:
    """One for each batch size, and then some in which the largest batch has room for prompts."""
    if not sizes:
        return []
    largest = sizes[-1]
    room = prompt_room(chunk_size)
    prompt_rows = sorted({-(-room // (share * width)) for share in (4, 2, 1)})
    return [
        *(Padding(size, width, size, spare_row) for size in sizes),
        *(Padding(largest + rows, width, largest, spare_row) for rows in prompt_rows),
    ]
