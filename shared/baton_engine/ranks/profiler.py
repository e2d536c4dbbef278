"""A rank's torch profile."""

import os
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from baton_engine.scheduling.plan import ProfileCommand, ProfileReport


class RankProfiler:
    """torch records the thread that starts it, so only the step thread calls this."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._running: tuple[profile, Path] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def execute(self, command: ProfileCommand) -> ProfileReport:
        """A profile that fails must not take the worker with it."""
        try:
            return self._start(command.path) if command.path else self._stop()
        except (OSError, RuntimeError) as error:
            return ProfileReport(failure=f"rank {self._rank}: {error}")

    def _start(self, stem: str) -> ProfileReport:
        file = Path(f"{stem}-rank-{self._rank}.trace.json")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(file.parent, os.W_OK):  # torch would only log that, at the end
            raise PermissionError(f"cannot write to {file.parent}")
        profiler = profile(activities=self._activities)
        profiler.start()
        self._running = profiler, file
        return ProfileReport()

    def _stop(self) -> ProfileReport:
        if self._running is None:
            return ProfileReport()
        profiler, file = self._running
        self._running = None
        profiler.stop()
        profiler.export_chrome_trace(str(file))
        return ProfileReport(file=str(file))
