"""Launches a replica's segments on one rank, and later reads back what came of them.

A step has three parts: `ModelRunner.forward`, then `Step.sample`, then `Step.finish`. Only the last
waits for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

from baton_engine.distributed.devices import Marker, download
from baton_engine.scheduling.plan import Masks, ReplicaPlan, Segment, SegmentOutput, StepPlan
from baton_engine.step.graphs import GraphRunner, find_graph
from baton_engine.step.inputs import Forward, StepInputs, StepShape
from baton_engine.step.logits import LogitsProcessor, mask_logits_
from baton_engine.step.logprobs import PromptRows, Scores, entries, read_prompt, score
from baton_engine.step.passes import Passes, SampleOutput, row_sums


@dataclass(frozen=True, slots=True)
class _SamplingState:
    """What a rank keeps of a request beside its row of the request table."""

    logprobs: int | None
    processor: LogitsProcessor | None


@dataclass(slots=True)
class _InflightSample:
    index: int  # of its segment
    segment: Segment
    state: _SamplingState
    rows: slice  # of the logits
    scores: Scores | None = None
    is_discarded: bool = False


class ModelRunner:
    def __init__(self, passes: Passes, graphs: list[GraphRunner], vocab_size: int) -> None:
        """`graphs` are in rising order of size. Any other step runs eagerly."""
        self.passes = passes
        self._graphs = graphs
        self._vocab_size = vocab_size
        self._device = passes.model.ops.device
        self._states: dict[int, _SamplingState] = {}  # by request

    def update(self, plan: ReplicaPlan) -> None:
        """Bring the requests' resident state up to date."""
        proposer = self.passes.proposer
        for request_row in plan.released:
            del self._states[request_row]
            proposer.remove_request(request_row)
        for spec in plan.sample_specs:
            processor = None
            if LogitsProcessor.is_needed_for(spec):
                processor = LogitsProcessor(spec, self._vocab_size, self._device)
            self._states[spec.request_row] = _SamplingState(spec.logprobs, processor)
            proposer.add_request(spec)
        self.passes.requests.update(plan)

    def forward(self, plan: StepPlan, segments: list[Segment]) -> "Step":
        if graph := find_graph(self._graphs, plan):
            forward = graph.forward(segments)
            samples = self._samples(segments)
            return Step(self.passes, segments, samples, forward, graph.sample, graph.padding.width)
        has_draft_layer = self.passes.model.draft_layer is not None
        shape = StepShape.of(plan, segments, has_draft_layer=has_draft_layer)
        inputs = StepInputs.of(segments).to(self._device)
        forward = self.passes.forward(inputs, shape)

        def sample() -> SampleOutput:
            return self.passes.sample(inputs, shape, forward)

        return Step(self.passes, segments, self._samples(segments), forward, sample)

    def _samples(self, segments: list[Segment]) -> list[_InflightSample]:
        samples = []
        first_row = 0
        for index, segment in enumerate(segments):
            if segment.next_token is None:
                rows = slice(first_row, first_row + segment.drafts + 1)
                samples.append(
                    _InflightSample(index, segment, self._states[segment.request_row], rows)
                )
                first_row += segment.drafts + 1
        return samples


class Step:
    """A step whose forward pass has been launched."""

    def __init__(
        self,
        passes: Passes,
        segments: list[Segment],
        samples: list[_InflightSample],
        forward: Forward,
        sample: Callable[[], SampleOutput],
        width: int = 1,
    ) -> None:
        """Each segment has been padded to a multiple of `width` tokens."""
        self._model = passes.model
        self._proposer = passes.proposer
        self._segments = segments
        self._samples = samples
        self._unsampled: tuple[Forward, Callable[[], SampleOutput]] | None = forward, sample
        self._prompts = self._read_prompts(forward, width)
        self._logit_sums = download(row_sums(forward.logits))  # before a mask adds −∞

    def sample(self, masks: Masks) -> None:
        assert self._unsampled
        forward, launch_sampling = self._unsampled
        self._unsampled = None  # or an overlapped step would keep its activations beside the next's
        scored = [each for each in self._samples if each.state.logprobs is not None]
        unprocessed = [forward.logits[each.rows].clone() for each in scored]
        for sample in self._samples:
            self._process_logits_(forward, sample, masks.get(sample.segment.request_row))

        output = launch_sampling()
        for index, sample in enumerate(self._samples):
            processor = sample.state.processor
            if processor and processor.penalties and not sample.is_discarded:
                processor.penalties.count_(output.sampled[sample.rows], output.accepted[index])
        for sample, logits in zip(scored, unprocessed, strict=True):
            tokens = output.sampled[sample.rows]
            sample.scores = score(self._model.ops, logits, tokens, sample.state.logprobs or 0)
        self._output = SampleOutput(
            download(output.sampled), download(output.accepted), download(output.drafts)
        )
        self._done = Marker(self._model.ops.device)

    def finish(self) -> list[SegmentOutput]:
        self._done.wait()
        outputs = [SegmentOutput() for _ in self._segments]
        for index, prompt in self._prompts.items():
            outputs[index].prompt_logprobs = prompt.logprobs
            outputs[index].is_finite = prompt.is_finite

        sampled = self._output.sampled.tolist()
        logit_sums = self._logit_sums.tolist()
        accepted = self._output.accepted.tolist()
        drafts = self._output.drafts.tolist()
        for index, sample in enumerate(self._samples):
            output = outputs[sample.index]
            if sample.is_discarded:
                output.is_discarded = True
                continue
            output.tokens = sampled[sample.rows][: accepted[index] + 1]
            output.is_finite &= isfinite(sum(logit_sums[sample.rows]))
            if sample.scores:
                output.logprobs = entries(sample.scores)[: len(output.tokens)]
            if self._proposer.runs_on_host:
                output.drafts = self._proposer.propose_on_host(
                    sample.segment.request_row, output.tokens
                )
            else:
                output.drafts = drafts[index]
        return outputs

    def _read_prompts(self, forward: Forward, width: int) -> dict[int, PromptRows]:
        prompts = {}
        first_row = 0
        for index, segment in enumerate(self._segments):
            length = len(segment.tokens)
            if segment.next_token is not None or length > segment.drafts + 1:
                prompts[index] = read_prompt(self._model, forward, segment, first_row)
            first_row += length + -length % width
        return prompts

    def _process_logits_(
        self, forward: Forward, sample: _InflightSample, masks: list[bytes] | None
    ) -> None:
        rows = sample.rows
        if masks is not None:
            sample.is_discarded = not masks
        if masks:  # first, so that `min_tokens` can see whether anything else is allowed
            mask_logits_(forward.logits[rows], masks)
        if processor := sample.state.processor:
            processor.process_logits_(
                forward.logits[rows], forward.tokens[rows], forward.positions[rows], sample.segment
            )
