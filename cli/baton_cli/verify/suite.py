"""Runs the checks in order, each building on those that passed before it."""

from collections.abc import Awaitable, Callable

from baton_cli.client.server import Overloaded, Refusal, ServerError
from baton_cli.client.terminal import progress
from baton_cli.verify.checks import cache, computing, drafts, handoff, prompts, streaming, tiers
from baton_cli.verify.deployment import Deployment
from baton_cli.verify.findings import Finding, Unchecked, VerifyReport, listing
from baton_cli.verify.probe import Probe

Check = Callable[[Probe], Awaitable[Finding]]

CHECKS: dict[str, Check] = {
    "prompt format": prompts.prompt_format,
    "decoding": computing.decoding,
    "prefill worker": handoff.prefill_worker,
    "hand-off": handoff.handoff,
    "chunks": computing.chunks,
    "speculation": drafts.speculation,
    "draft cache": drafts.draft_cache,
    "prefix cache": cache.prefix_cache,
    "cache tiers": tiers.cache_tiers,
    "batching": computing.batching,
    "streaming": streaming.streaming,
}


async def run_checks(
    probe: Probe, checks: dict[str, Check], on_finding: Callable[[Finding], None]
) -> VerifyReport:
    findings = []
    with progress("checks", len(checks)) as advance:
        for name, check in checks.items():
            finding = await _run(check, probe)
            finding.check = name
            if finding.status in ("ok", "warn"):
                probe.passed_checks.add(name)
            findings.append(finding)
            on_finding(finding)
            advance()
    return VerifyReport(
        url=probe.server.url,
        model=probe.server.model,
        seed=probe.limits.seed,
        deployment=probe.deployment.model_dump(exclude={"workers"}),
        passed=bool(probe.passed_checks) and all(finding.status != "fail" for finding in findings),
        findings=findings,
        not_checked=await _not_checked(probe, findings),
    )


async def _run(check: Check, probe: Probe) -> Finding:
    try:
        return await check(probe)
    except (Unchecked, Overloaded) as reason:
        return Finding(status="skip", detail=str(reason))
    except ServerError as error:
        if isinstance(error, Refusal) and not probe.deployment.workers:
            return Finding(status="skip", detail=str(error))
        return Finding(status="fail", detail=str(error), part="the server, which failed a request")


async def _not_checked(probe: Probe, findings: list[Finding]) -> list[str]:
    before = probe.deployment
    gaps = []
    if skipped := [finding.check for finding in findings if finding.status == "skip"]:
        gaps.append(listing(skipped))
    if probe.longest <= before.index_topk:
        gaps.append(f"prompts past index_topk ({before.index_topk}); raise --max-length")
    sent = {w.id: w.kv_bytes_sent for w in (await Deployment.of(probe.server)).workers}
    unreached = [w.id for w in before.of_role("prefill") if sent.get(w.id) == w.kv_bytes_sent]
    for worker in before.of_role("decode"):
        for rank in range(worker.dp_size):
            if (worker.id, rank) not in probe.reached:
                unreached.append(f"replica {rank} of {worker.id}")
    if unreached:
        gaps.append(f"{listing(unreached)}, which no request reached")
    if not any(finding.check.endswith("scores") for finding in findings):
        gaps.append("a fault that every path shares, which needs --reference or --against")
    return gaps
