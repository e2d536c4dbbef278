"""The ways in which a worker may cut up the same work: steps, chunks and batches."""

from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import NEW_TOKENS, Probe
from baton_cli.verify.traces import Gap, gap_between, output_gap
from baton_cli.verify.trials import Results, run_cases, run_lengths
from baton_core.tasks import all_of

_BATCH = 4  # at least, and two for each replica
_LARGEST_BATCH = 64


async def decoding(probe: Probe) -> Finding:
    async def trial(length: int) -> Gap:
        decoded = await probe.trace(await probe.prompt(length))
        prefilled = await probe.trace(await probe.extended(decoded), 1, echo=True)
        return output_gap(decoded.written, prefilled.read[length:])

    results = await run_lengths(probe, trial, probe.tolerances.at_first)
    probe.tolerances.allow_for(results.usual_gaps)
    if probe.deployment.cp_size("decode") > 1:
        part = "context parallelism, or else the decode step"
    elif needs_the_indexer(results, probe):
        part = "the indexer, which selects other tokens when decoding than when prefilling"
    else:
        part = "the decode step, or the cache that it reads"
    return results.finding("decoded and prefilled tokens", part)


async def chunks(probe: Probe) -> Finding:
    """One request decodes across the end of a chunk, and another prefills across it."""
    size = probe.deployment.chunk_size
    if not size:
        raise Unchecked("the server names no chunk size")
    if size > probe.longest:
        raise Unchecked(f"a chunk of {size} tokens is beyond --max-length or the context")
    length = max(size - NEW_TOKENS // 2, 2)
    handoff = "hand-off" in probe.passed_checks

    async def trial() -> Gap:
        whole = await probe.trace(await probe.prompt(length), 2 * NEW_TOKENS)
        longer = await probe.extended(whole, NEW_TOKENS)
        cut = await probe.trace(longer, echo=True, handoff=handoff)
        return output_gap(whole.written, cut.read[length:] + cut.written)

    results = await run_cases(probe, {size: trial}, probe.tolerances.within)
    part = "chunked prefill"
    if handoff:
        part += ", or the hand-off of a second chunk"
    return results.finding("one chunk and two", part)


async def batching(probe: Probe) -> Finding:
    """A batch also spreads over the workers and replicas, so one that differs shows here."""
    replicas = sum(worker.dp_size for worker in probe.deployment.of_role("decode"))
    size = min(max(_BATCH, 2 * replicas), _LARGEST_BATCH)
    lengths = probe.lengths[::-2]
    differing: set[str] = set()

    async def trial() -> Gap:
        prompts = [await probe.prompt(lengths[i % len(lengths)] + i) for i in range(size)]
        together = await all_of(
            probe.trace(p, pinned=False, **probe.verified_switches) for p in prompts
        )
        gaps = [gap_between(await probe.trace(trace.prompt), trace) for trace in together]
        worst, trace = max(zip(gaps, together, strict=True), key=lambda pair: pair[0].size)
        if trace.route and worst.size > probe.tolerances.within:
            differing.add(f"replica {trace.route['dp_rank']} of {trace.route['worker']}")
        return worst

    results = await run_cases(probe, {f"{size} at once": trial}, probe.tolerances.within)
    where = f", or else {' or '.join(sorted(differing))}" if replicas > 1 else ""
    return results.finding("lone and batched requests", f"batching{where}")


def needs_the_indexer(results: Results[int], probe: Probe) -> bool:
    """Whether the failures begin where attention turns sparse."""
    topk = probe.deployment.index_topk
    page = probe.deployment.page_size
    if not (results.failed and any(length + NEW_TOKENS <= topk for length in results.passed)):
        return False
    shortest = min(results.failed)
    return shortest + NEW_TOKENS > topk and (page < topk or shortest <= page)
