"""Another server's answers, or this one's from an earlier day."""

from functools import partial
from typing import Self

from baton_cli.client.files import Stored
from baton_cli.client.server import Refusal
from baton_cli.verify.checks.computing import needs_the_indexer
from baton_cli.verify.checks.prompts import compare_lengths, compare_prompts, counted, rendered
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.probe import Probe
from baton_cli.verify.tolerances import Precision
from baton_cli.verify.traces import Gap, Trace, gap_between
from baton_cli.verify.trials import ATTEMPTS, run_cases


class Recording(Stored):
    written_by = "baton verify --record"
    format: str = "baton-verify-recording"
    version: int = 1
    model: str
    precision: Precision
    prompts: dict[str, str]
    prompt_lengths: dict[str, int]
    traces: dict[int, list[Trace]]  # by length, one for each attempt

    @classmethod
    async def of(cls, trusted: Probe, tested: Probe) -> Self:
        """The trusted server's answers, at the lengths that matter to the tested one."""
        traces = {
            length: [await _answer(trusted, await tested.prompt(length)) for _ in range(ATTEMPTS)]
            for length in tested.lengths
            if length <= trusted.longest
        }
        return cls(
            model=trusted.server.model,
            precision=trusted.deployment.precision,
            prompts=await rendered(trusted),
            prompt_lengths=await counted(trusted),
            traces=traces,
        )

    async def check_prompts(self, probe: Probe) -> Finding:
        try:
            return compare_prompts(await rendered(probe), self.prompts, "the trusted server")
        except Unchecked:
            return compare_lengths(await counted(probe), self.prompt_lengths, "the trusted server")

    async def check_scores(self, probe: Probe) -> Finding:
        async def trial(unused: list[Trace]) -> Gap:
            trusted = unused.pop(0)
            return gap_between(trusted, await _answer(probe, trusted.prompt))

        cases = {
            length: partial(trial, traces * ATTEMPTS)
            for length, traces in self.traces.items()
            if traces and length <= probe.longest
        }
        if not cases:
            raise Unchecked("no recorded prompt fits --max-length and the context")
        tolerance = probe.tolerances.beside(self.precision)
        results = await run_cases(probe, cases, tolerance)
        part = "the indexer" if needs_the_indexer(results, probe) else "the model's weights or code"
        if self.model != probe.server.model:
            part += f"; the trusted server's is named {self.model}"
        return results.finding("its scores and the trusted server's", part)


async def _answer(probe: Probe, prompt: list[int]) -> Trace:
    try:
        return await probe.trace(prompt, echo=True, **probe.verified_switches)
    except (Refusal, Unchecked):  # not every server scores a prompt
        return await probe.trace(prompt, **probe.verified_switches)
