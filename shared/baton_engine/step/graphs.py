"""Decode and verify steps padded to fixed shapes, which a GPU replays as CUDA graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from msgspec import structs

from baton_core.generation import Sampling
from baton_engine.distributed.devices import upload
from baton_engine.scheduling.plan import Draw, Plan, Segment
from baton_engine.step.inputs import Inputs, Shape
from baton_engine.step.passes import Drawn, Forward, Passes

T = TypeVar("T")


class FixedStep:
    """For `size` segments of `width` tokens in every replica.

    Padding writes only to the spare page, which no request's segment reads: it may hold NaN.
    It is two graphs, so that penalties and grammars can change the logits between them.
    """

    def __init__(
        self, passes: Passes, size: int, width: int, positions: int, recorder: "Recorder"
    ) -> None:
        self.size, self.width, self._cache = size, width, passes.cache
        replicas, cache = passes.topology.layout.dp_size, passes.cache
        shape = Shape(
            [size * width] * replicas, [size] * replicas, positions, carries=True, padded=True
        )
        empty = self._padded([])
        table = empty.page_table.new_full(
            (size, -(-positions // cache.page_size)), cache.spare_page
        )
        self._inputs = replace(empty, page_table=table).map(lambda t: t.to(cache.ops.device))

        self._forward = recorder.record(lambda: passes.forward(self._inputs, shape))
        self._latest = self._forward()
        self.draw: Callable[[], Drawn] = recorder.record(
            lambda: passes.draw(self._inputs, shape, self._latest)
        )

    def fits(self, plan: Plan) -> bool:
        return all(
            len(replica.segments) <= self.size and all(map(_decodes, replica.segments))
            for replica in plan.replicas
        )

    def forward(self, segments: list[Segment]) -> Forward:
        for fixed, new in zip(self._inputs.tensors, self._padded(segments).tensors, strict=True):
            corner = tuple(map(slice, map(min, fixed.shape, new.shape)))  # page tables vary
            fixed[corner] = upload(new[corner].contiguous(), fixed.device)
        self._latest = self._forward()
        return self._latest

    def _padded(self, segments: list[Segment]) -> Inputs:
        spare = self._cache.spare_page
        pages = [spare] * -(-self.width // self._cache.page_size)  # as far as its drafts reach
        filler = Segment([0], 0, pages, draw=Draw(Sampling(temperature=0)))
        segments = segments + [filler] * (self.size - len(segments))
        widened = [
            structs.replace(
                segment,
                tokens=segment.tokens + [0] * (self.width - len(segment.tokens)),
                draw=segment.draw and structs.replace(segment.draw, drafts=self.width - 1),
            )
            for segment in segments
        ]
        return Inputs.of(widened, spare, [len(segment.tokens) for segment in segments])


class Recorder:
    """Captures functions of fixed tensors as CUDA graphs. Elsewhere, they are simply called."""

    def __init__(self, device: torch.device) -> None:
        # The graphs never run at once, so their temporaries can share memory.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, function: Callable[[], T]) -> Callable[[], T]:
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


def batch_sizes(largest: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: no step is more than a third padding."""
    sizes = {factor << power for power in range(largest.bit_length()) for factor in (1, 3)}
    return (*sorted(size for size in sizes if size < largest), largest)


def _decodes(segment: Segment) -> bool:
    return segment.draw is not None and len(segment.tokens) == segment.draw.drafts + 1
