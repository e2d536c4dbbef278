"""A prefix that is restored from each cache tier, against one that is computed cold."""

import asyncio
from functools import partial

from baton_cli.client.reply import Json
from baton_cli.verify.checks.drafts import compare_acceptance, has_draft_layer
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import NEW_TOKENS, Probe
from baton_cli.verify.traces import Gap, Trace, gap_between
from baton_cli.verify.trials import run_cases

_TRIES = 5  # a page takes a moment to reach a tier
_RETRY_SECONDS = 0.05


class _NotRestoredError(Exception):
    pass


async def cache_tiers(probe: Probe) -> Finding:
    if not (tiers := probe.deployment.tiers):
        raise Unchecked("no cache tier is on")
    try:
        finding = await _compare_scores(probe, tiers)
        if finding.status != "fail" and has_draft_layer(probe):
            for tier in tiers:
                await _compare_drafts(probe, tier, finding)
    except _NotRestoredError as error:
        detail = f"nothing came back from the {error} tier; the worker's log may say why"
        return Finding(status="fail", detail=detail, part=f"the {error} tier, which never hits")
    return finding


async def _compare_scores(probe: Probe, tiers: list[str]) -> Finding:
    async def trial(tier: str) -> Gap:
        prompt = await probe.prompt(probe.lengths[-1])  # so that restored index keys are read
        warm = await _restored(probe, tier, prompt, NEW_TOKENS, {})
        return gap_between(await probe.trace(prompt), warm)

    cases = {f"the {tier} tier": partial(trial, tier) for tier in tiers}
    results = await run_cases(probe, cases, probe.tolerances.within)
    return results.finding("restored and cold prompts", "the pages that a cache tier restores")


async def _compare_drafts(probe: Probe, tier: str, finding: Finding) -> None:
    turn = asyncio.Lock()

    async def restored(prompt: list[int], new_tokens: int, fields: Json) -> Trace:
        async with turn:
            return await _restored(probe, tier, prompt, new_tokens, fields, speculation=True)

    after, cold, is_faulty = await compare_acceptance(probe, restored)
    finding.detail += f"; acceptance length {after:.2f} from {tier}, and {cold:.2f} cold"
    finding.figures |= {f"{tier}_acceptance": after, f"{tier}_cold_acceptance": cold}
    if is_faulty:
        finding.status = "fail"
        finding.part = "the draft layer's cache, which a tier does not restore intact"


async def _restored(
    probe: Probe, tier: str, prompt: list[int], new_tokens: int, fields: Json, **path: bool
) -> Trace:
    """Calls must not overlap, or one takes another's freed pages before they are overwritten."""
    for attempt in range(_TRIES):
        await probe.trace(prompt, 1, prefix_cache=True)
        await asyncio.sleep(_RETRY_SECONDS * 3**attempt)
        await probe.trace(prompt, 1, evict_to=tier)
        # This overwrites the freed pages, which would still hold what a restore fails to write.
        await probe.trace(prompt[::-1], 1)
        warm = await probe.trace(prompt, new_tokens, fields, prefix_cache=True, **path)
        if warm.route[f"{tier}_tokens"] > len(prompt) // 2:
            return warm
    raise _NotRestoredError(tier)
