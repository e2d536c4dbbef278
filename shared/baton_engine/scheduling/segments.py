"""Turns the state of a sequence into its part of a plan."""

from baton_engine.scheduling.plan import Draw, Segment, Shipment
from baton_engine.scheduling.sequence import Sequence, UnseenDraw


def next_segment(sequence: Sequence, budget: int) -> Segment | None:
    """Up to `budget` uncomputed tokens. The one token of a decode step needs no budget."""
    start = sequence.computed
    decoding = start == len(sequence.tokens) - 1
    end = min(sequence.goal, start + (1 if decoding else budget))
    if end == start:
        return None
    segment = Segment(
        sequence.tokens[start:end],
        start,
        sequence.pages,
        prompt_logprobs=sequence.prompt_logprobs_wanted,
    )
    if end < len(sequence.tokens):
        segment.next_token = sequence.tokens[end]
    else:
        segment.draw, drafts = _draw(sequence)
        if sequence.constraint and not segment.draw.masks:
            return None  # other grammars have used up this step's time for masks
        segment.tokens += drafts
    return segment


def carried_segment(sequence: Sequence, unseen: UnseenDraw, drafts: int) -> Segment | None:
    """The step after one that is still running, unless the two could pass the token limit."""
    request, start = sequence.request, len(sequence.tokens) + unseen.draw.drafts
    drafts *= sequence.speculates
    if start + drafts + 1 >= len(request.prompt) + request.max_tokens:
        return None
    draw = _base_draw(sequence)
    draw.drafts = drafts
    return Segment([0] * (drafts + 1), start, sequence.pages, draw=draw, carried=unseen.index)


def next_shipment(sequence: Sequence, computed: int, page_size: int, most: int) -> Shipment | None:
    """Up to `most` unsent pages that are complete once `computed` tokens are in the cache."""
    if (export := sequence.export) is None:
        return None
    complete = len(sequence.pages) if computed == sequence.goal else computed // page_size
    pages = sequence.pages[export.first_page + export.sent : complete][:most]
    return Shipment(export.destination, export.sent, pages) if pages else None


def _draw(sequence: Sequence) -> tuple[Draw, list[int]]:
    request = sequence.request
    draw = _base_draw(sequence)
    drafts = sequence.drafter.draft(sequence.tokens) if sequence.drafter else sequence.drafts
    room = request.max_tokens - sequence.generated - 1
    drafts = drafts[:room] if sequence.speculates else []
    if sequence.constraint:
        draw.masks = sequence.constraint.masks(drafts)
        drafts = drafts[: len(draw.masks) - 1]
    if request.sampling.penalises:
        draw.output = sequence.tokens[len(request.prompt) :]
    draw.drafts = len(drafts)
    return draw, drafts


def _base_draw(sequence: Sequence) -> Draw:
    """The part of a draw that can be known while the step before is still running."""
    request = sequence.request
    draw = Draw(sequence.sampling_without_bias, logprobs=request.logprobs)
    if sequence.generated < request.min_tokens:
        draw.earliest_stop = len(request.prompt) + request.min_tokens
    draw.previous = sequence.previous_draw
    if draw.previous is None:
        draw.sampling = request.sampling
        if request.sampling.repetition_penalty != 1:
            draw.prompt = list(set(request.prompt))
        if draw.earliest_stop:
            draw.stop_tokens = request.stop_tokens
    return draw
