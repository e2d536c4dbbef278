"""Speculation must change no answer, so a fault in the drafts shows only in their acceptance."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from baton_cli.client.chance import sign_test
from baton_cli.client.reply import Json
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import Probe
from baton_cli.verify.traces import Gap, Trace, gap_between
from baton_cli.verify.trials import run_cases
from baton_core.tasks import all_of

_PROMPT_TOKENS = 200
_REPLY_TOKENS = 24
_FIRST_PAIRS = 12  # a stale draft cache changes the acceptance of only about half of the replies
_FURTHER_PAIRS = 24
_PAIR_TOKENS = 48
_POOR_ACCEPTANCE = 1.2
_CLEAR_DROP = 0.05
_BY_CHANCE = 0.01

_Pair = tuple[Trace, Trace]  # one prompt, with its pages supplied and computed here
Supplied = Callable[[list[int], int, Json], Awaitable[Trace]]  # takes what `Probe.trace` does


async def speculation(probe: Probe) -> Finding:
    if not probe.deployment.speculation:
        raise Unchecked("the server names no speculation")
    drafted: list[Trace] = []

    async def trial(length: int) -> Gap:
        prompt = await probe.prompt(length)
        drafted.append(await probe.trace(prompt, _REPLY_TOKENS, speculation=True))
        return gap_between(drafted[-1], await probe.trace(prompt, _REPLY_TOKENS))

    lengths = sorted({probe.lengths[0], _prompt_length(probe)})
    cases = {length: partial(trial, length) for length in lengths}
    results = await run_cases(probe, cases, probe.tolerances.within)
    if not any(trace.route["draft_tokens"] for trace in drafted):
        raise Unchecked("the server drafted no token for these prompts")
    finding = results.finding("drafted and plain replies", "the verification of drafts")
    acceptance = finding.figures["acceptance_length"] = _acceptance(drafted)
    finding.detail += f"; acceptance length {acceptance:.2f}"
    if finding.status == "ok" and acceptance < _POOR_ACCEPTANCE and has_draft_layer(probe):
        finding.status = "warn"
        finding.detail += ", so the draft layer costs more than it saves"
    return finding


async def draft_cache(probe: Probe) -> Finding:
    if not has_draft_layer(probe):
        raise Unchecked("the server names no draft layer")
    if "hand-off" not in probe.passed_checks:
        raise Unchecked("it needs a sound hand-off")
    handed_off = partial(probe.trace, speculation=True, handoff=True)
    handed, local, is_faulty = await compare_acceptance(probe, handed_off)
    return Finding(
        status="fail" if is_faulty else "ok",
        detail=f"acceptance length {handed:.2f} after a hand-off, and {local:.2f} without",
        part="the draft layer's cache, which is not handed over intact" if is_faulty else None,
        figures={"handed_off": handed, "local": local},
    )


async def compare_acceptance(probe: Probe, supplied: Supplied) -> tuple[float, float, bool]:
    """With a prompt's pages supplied, with them computed here, and whether the first is worse."""
    pairs = await _pairs(probe, supplied, _FIRST_PAIRS)
    is_faulty = False
    if _looks_worse(probe, pairs):
        pairs = await _pairs(probe, supplied, _FURTHER_PAIRS)
        is_clear = probe.deployment.is_exact or sign_test(_drops(pairs)) < _BY_CHANCE
        is_faulty = is_clear and _looks_worse(probe, pairs)
    after, local = map(_acceptance, zip(*pairs, strict=True))
    return after, local, is_faulty


async def _pairs(probe: Probe, supplied: Supplied, count: int) -> list[_Pair]:
    """Sampled, since a greedy reply that is easy to guess hides a worse draft."""
    length = _prompt_length(probe)
    requests = [(await probe.prompt(length), probe.rng.getrandbits(32)) for _ in range(count)]

    async def answer(path: Supplied) -> list[Trace]:
        return await all_of(
            path(prompt, _PAIR_TOKENS, {"temperature": 1, "seed": seed})
            for prompt, seed in requests
        )

    local = partial(probe.trace, speculation=True)
    return list(zip(await answer(supplied), await answer(local), strict=True))


def _prompt_length(probe: Probe) -> int:
    """Past index_topk, since the draft layer has index keys of its own."""
    return max(probe.lengths[-1], min(_PROMPT_TOKENS, probe.longest))


def _looks_worse(probe: Probe, pairs: list[_Pair]) -> bool:
    if probe.deployment.is_exact:
        return any(_drops(pairs))
    return statistics.fmean(_drops(pairs)) > _CLEAR_DROP


def _drops(pairs: list[_Pair]) -> list[float]:
    return [_acceptance([local]) - _acceptance([handed]) for handed, local in pairs]


def _acceptance(traces: Sequence[Trace]) -> float:
    """Tokens for each step that verified drafts, the model's own included."""
    accepted: int = sum(trace.route["accepted_tokens"] for trace in traces)
    steps: int = sum(trace.route["verify_steps"] for trace in traces)
    return 1 + accepted / max(steps, 1)


def has_draft_layer(probe: Probe) -> bool:
    return probe.deployment.speculation not in ("", "NGRAM")
