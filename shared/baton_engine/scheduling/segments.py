"""Turns the state of a sequence into its part of a plan."""

from baton_engine.scheduling.plan import PageUpdate, SampleSpec, Segment
from baton_engine.scheduling.sequence import Generation, Sequence


def prompt_segment(sequence: Sequence, tokens: int) -> Segment:
    """The next chunk of a prompt, which stops short of its last token."""
    start = sequence.scheduled
    end = start + tokens
    return Segment(
        sequence.request_row,
        sequence.tokens[start:end],
        start,
        next_token=sequence.tokens[end],
        prompt_logprobs=sequence.wanted_prompt_logprobs,
    )


def sampling_segment(generation: Generation) -> Segment:
    """All the tokens that are not yet computed, and the drafts after them."""
    room = generation.max_length - len(generation.tokens) - 1
    drafts = generation.drafts[:room] if generation.speculates else []
    return Segment(
        generation.request_row,
        generation.tokens[generation.scheduled :] + drafts,
        generation.scheduled,
        drafts=len(drafts),
        prompt_logprobs=generation.wanted_prompt_logprobs,
    )


def carried_segment(generation: Generation, inflight: Segment, drafts: int) -> Segment | None:
    """The step after one that is still running, unless the two could pass the token limit."""
    latest_start = len(generation.tokens) + inflight.drafts
    if not generation.speculates:
        drafts = 0
    if latest_start + drafts + 1 >= generation.max_length:
        return None
    placeholders = [0] * (drafts + 1)
    return Segment(
        generation.request_row, placeholders, latest_start, drafts=drafts, is_carried=True
    )


def sample_spec(generation: Generation, *, with_tokens: bool) -> SampleSpec:
    request = generation.request
    spec = SampleSpec(generation.request_row, request.sampling, request.logprobs)
    if with_tokens or request.sampling.repetition_penalty != 1:
        spec.prompt = request.prompt
    if with_tokens or request.sampling.penalises:
        spec.output = generation.tokens[len(request.prompt) :]
    if generation.generated < request.min_tokens:
        spec.stop_tokens = request.stop_tokens
        spec.earliest_stop = len(request.prompt) + request.min_tokens
    return spec


def table_entries(spec: SampleSpec) -> int:
    tables = (spec.sampling.logit_bias, spec.prompt, spec.output, spec.stop_tokens)
    return sum(map(len, tables))


def take_page_updates(sequence: Sequence) -> list[PageUpdate]:
    """The entries that the ranks have not been sent, which from now on count as sent."""
    updates = []
    for group, table in enumerate(sequence.page_tables):
        first = max(table.synced, table.first)
        if first < table.end:
            updates.append(
                PageUpdate(sequence.request_row, group, first, table.between(first, table.end))
            )
            table.synced = table.end
    return updates
