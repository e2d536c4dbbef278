"""Starts and stops a torch profile on all of a worker's ranks."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

from baton_engine.scheduling.plan import ProfileCommand, ProfileReport, RankReport, StepPlan

log = logging.getLogger(__name__)

MAX_STEPS = 1000  # a profile stays in memory until it is saved

_Reports = asyncio.Future[list[ProfileReport]]


class ProfileError(Exception):
    pass


class Profiles:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._steps_left: int | None = None  # None unless a profile is running
        self._unplanned: deque[ProfileCommand] = deque()
        self._unanswered: deque[_Reports] = deque()
        self._saving: _Reports | None = None  # until `stop` has returned its files

    async def start(self, stem: Path, steps: int) -> None:
        if self._steps_left is not None:
            raise ProfileError("a profile is already running")
        self._steps_left = min(steps or MAX_STEPS, MAX_STEPS)
        self._saving = None
        try:
            await _checked(self._send(ProfileCommand(str(stem))))
        except ProfileError:
            self._send_stop()  # for the ranks that did start
            self._saving = None
            raise

    async def stop(self) -> list[str]:
        """The files, also of a profile that has ended by itself."""
        if self._steps_left is not None:
            self._send_stop()
        if (saving := self._saving) is None:
            raise ProfileError("no profile is running")
        self._saving = None
        return [report.file for report in await _checked(saving)]

    def add_to(self, plan: StepPlan) -> None:
        if self._steps_left == 0:
            self._send_stop()
        if self._unplanned:
            plan.profile = self._unplanned.popleft()
        if self._steps_left and plan.computes:
            self._steps_left -= 1

    def apply(self, plan: StepPlan, reports: list[RankReport]) -> None:
        if plan.profile is None:
            return
        own = [report.profile for report in reports if report.profile]
        if files := [report.file for report in own if report.file]:
            log.info("saved the profile as %s", ", ".join(files))
        self._unanswered.popleft().set_result(own)

    def _send_stop(self) -> None:
        self._steps_left = None
        self._saving = self._send(ProfileCommand())

    def _send(self, command: ProfileCommand) -> _Reports:
        self._unplanned.append(command)
        self._unanswered.append(asyncio.get_running_loop().create_future())
        self._wake()
        return self._unanswered[-1]


async def _checked(answer: _Reports) -> list[ProfileReport]:
    reports = await asyncio.shield(answer)
    if failure := next((report.failure for report in reports if report.failure), None):
        raise ProfileError(failure)
    return reports
