"""What a prefill worker computes, and then what arrives of it.

The handed-off request always goes first. After a local run of the same prompt, it could be given
pages that still hold what the hand-off fails to write.
"""

import statistics

from baton_cli.client.refused_peers import describe_refused_peers
from baton_cli.verify.checks.computing import needs_the_indexer
from baton_cli.verify.deployment import Deployment
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import Probe
from baton_cli.verify.traces import Gap, output_gap, prompt_gap
from baton_cli.verify.trials import run_lengths

_OUTLIER_RATIO = 1.5  # times the gap of any other rank


async def prefill_worker(probe: Probe) -> Finding:
    _need_prefill_worker(probe)

    async def trial(length: int) -> Gap:
        prompt = await probe.prompt(length)
        there = await probe.trace(prompt, 1, echo=True, handoff=True)
        here = await probe.trace(prompt, 1, echo=True)
        return prompt_gap(there.read[1:], here.read[1:])

    results = await run_lengths(probe, trial, probe.tolerances.at_first)
    probe.tolerances.allow_for(results.usual_gaps)
    if (ranks := probe.deployment.cp_size("prefill")) > 1:
        part = "context parallelism on the prefill worker"
        if (rank := _worst_rank(list(results.failed.values()), ranks)) is not None:
            part += f", most of all the tokens of its rank {rank}: check their positions"
    elif needs_the_indexer(results, probe):
        part = "the prefill worker's indexer"
    else:
        part = "the prefill worker: its weights, its layout or its kernels"
    return results.finding("its scores and the decode worker's", part)


async def handoff(probe: Probe) -> Finding:
    _need_prefill_worker(probe)
    if "prefill worker" not in probe.passed_checks:
        raise Unchecked("the prefill worker must be sound first")

    async def trial(length: int) -> Gap:
        handed = await probe.trace(await probe.prompt(length), handoff=True)
        if not handed.route["handed_off_tokens"]:
            return Gap(problem="nothing was handed off")
        return output_gap(handed.written, (await probe.trace(handed.prompt)).written)

    results = await run_lengths(probe, trial, probe.tolerances.within)
    if any(gap.problem for gap in results.failed.values()):
        now = await Deployment.of(probe.server)  # the failures may have just listed a peer
        reasons = describe_refused_peers([worker.model_dump() for worker in now.workers])
        part = f"the link between the workers: {'; '.join(reasons) or 'their logs say why'}"
    elif needs_the_indexer(results, probe):
        topk = probe.deployment.index_topk
        chunk = probe.deployment.chunk_size
        part = f"the index keys in the hand-off, since only tokens past index_topk ({topk}) differ"
        if max(results.passed) <= chunk + 1 < min(results.failed):
            part += "; or else a prompt's second chunk, which begins there too"
    else:
        part = "the pages in the hand-off"
    return results.finding("handed-off and local prompts", part)


def _need_prefill_worker(probe: Probe) -> None:
    if not probe.deployment.of_role("prefill"):
        raise Unchecked("the server lists no prefill worker")


def _worst_rank(gaps: list[Gap], ranks: int) -> int | None:
    """Tokens are sharded round-robin, and the distance at index i comes of token i."""
    means = [
        statistics.fmean(
            [distance for gap in gaps for distance in gap.distances[rank::ranks]] or [0]
        )
        for rank in range(ranks)
    ]
    *_, second, worst = sorted(means)
    return means.index(worst) if worst > _OUTLIER_RATIO * second else None
