"""What a check concludes, and the report of them all."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from baton_cli.client.files import Stored
from baton_cli.client.reply import Json

Status = Literal["ok", "warn", "fail", "skip"]


class Unchecked(Exception):
    """A check cannot run on this server, for the reason given."""


class Finding(BaseModel):
    check: str = ""
    status: Status
    detail: str
    part: str | None = None  # at fault
    tolerance: float | None = None
    gaps: dict[str, float] = {}  # by case
    figures: dict[str, float] = {}

    def __str__(self) -> str:
        line = (
            f"{'FAIL' if self.status == 'fail' else self.status:<5} {self.check:<17} {self.detail}"
        )
        return line + (f"\n{'':<24}→ {self.part}" if self.part else "")


class VerifyReport(Stored):
    format: str = "baton-verify-report"
    version: int = 1
    url: str
    model: str
    seed: int
    deployment: Json
    passed: bool
    findings: list[Finding]
    not_checked: list[str]

    def conclusion(self) -> str:
        faults = [finding for finding in self.findings if finding.status == "fail"]
        if faults:
            # Later checks build on earlier ones, so they may only echo the first fault.
            verdict = f"At fault: {faults[0].part}.\n--seed {self.seed} repeats these prompts."
        else:
            verdict = "No fault was found." if self.passed else "Nothing could be checked."
        gaps = "".join(f"Not checked: {what}.\n" for what in self.not_checked)
        return f"\n{gaps}{verdict}"


def listing(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last
