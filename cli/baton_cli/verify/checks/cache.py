"""Answers from the prefix cache, against answers computed cold."""

from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import NEW_TOKENS, Probe
from baton_cli.verify.traces import Gap, gap_between
from baton_cli.verify.trials import Trial, run_cases

_PAGES = 8


async def prefix_cache(probe: Probe) -> Finding:
    deployment = probe.deployment
    if deployment.workers and not any(worker.prefix_cache for worker in deployment.workers):
        raise Unchecked("the prefix cache is off")
    page = deployment.page_size
    hits = 0
    length = min(probe.lengths[-1], _PAGES * max(page, 16) + 1)

    async def compare(prompt: list[int], *earlier: list[int], handoff: bool = False) -> Gap:
        nonlocal hits
        cold = await probe.trace(prompt)  # first, for a server that cannot be told to stay cold
        for each in earlier:
            await probe.trace(each, 1, prefix_cache=True, handoff=handoff)
        # This overwrites any page that was freed but is still listed.
        await probe.trace(await probe.prompt(length), 1, handoff=handoff)
        warm = await probe.trace(prompt, prefix_cache=True, handoff=handoff)
        hits += warm.cached_tokens
        return gap_between(cold, warm)

    async def repeated() -> Gap:
        prompt = await probe.prompt(probe.lengths[-1])  # so that cached index keys are read
        return await compare(prompt, prompt)

    async def spliced(*, handoff: bool = False) -> Gap:
        """The later pages are all cached too, but behind another beginning."""
        start = await probe.prompt(length)
        rest = await probe.prompt(length)
        cut = max(length // 2 // page, 1) * page + 1
        rest[cut - 1 : cut] = start[cut - 1 : cut]
        return await compare(start[:cut] + rest[cut:], start, rest, handoff=handoff)

    async def continued() -> Gap:
        """A page that was filled by decoding, where drafts were also written and rejected."""
        prompt = await probe.prompt(max(length // page * page - NEW_TOKENS // 2, 2))
        drafts = "speculation" in probe.passed_checks
        turn = await probe.trace(prompt, prefix_cache=True, speculation=drafts)
        return await compare(await probe.extended(turn))

    cases: dict[str, Trial] = {"a repeated prompt": repeated, "a shared beginning": spliced}
    if deployment.workers:
        cases["a continued reply"] = continued
    if "hand-off" in probe.passed_checks:
        cases["a handed-off remainder"] = lambda: spliced(handoff=True)
    results = await run_cases(probe, cases, probe.tolerances.within)
    if not (hits or results.failed):
        raise Unchecked("the server reported no cached tokens")
    return results.finding("cached and cold prompts", "the prefix cache: a page is stale")
