"""The stages, and running one. Only the standard library: the bundle may not be unpacked yet."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tools.gpu_check.paths import EXPECTED, KERNEL_TESTS, ROOT

STAGE_SECONDS = 470
_INTERPRETED_SECONDS = 1800  # without a GPU, each kernel is interpreted and then compiled
_LAST_WORDS_SECONDS = 5
_MOST_LANES = 8

Command = Sequence[str]  # Python's arguments


@dataclass(frozen=True)
class Stage:
    title: str
    commands: Sequence[Command]
    seconds: float = STAGE_SECONDS  # after which it is stopped


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float
    output: str


def stages(device: str) -> dict[int, Stage]:
    # Only these plugins, since a GPU image has others that Baton was never tried with.
    plugins = "asyncio", "instafail", "timeout", "xdist"
    pytest = ["-m", "pytest", *(f"-p{name}" for name in plugins), "-q", "--tb=short"]
    pytest.append("--instafail")  # so that a stage which is stopped still shows its failures
    if EXPECTED.exists():
        pytest.append(f"--expected={EXPECTED}")
    lanes = min(len(os.sched_getaffinity(0)), _MOST_LANES)  # compiling takes most of the time
    kernels = [f"-n{lanes}", "-m", "not slow", *KERNEL_TESTS]
    kernel_seconds = STAGE_SECONDS
    if device == "cpu":
        kernels.append("--compile-launches")
        kernel_seconds = _INTERPRETED_SECONDS
    serving = ["-m", "slow", "tests/engine/test_gpu.py"]

    def tool(name: str) -> Command:
        return ["-m", f"tools.gpu_check.{name}", device]

    return {
        1: Stage("every kernel against its reference", [pytest + kernels], kernel_seconds),
        2: Stage("baton serve and baton verify on the trained model", [pytest + serving]),
        3: Stage("steps of a four-layer V3.2", [tool("step_times")]),
        4: Stage("collectives and the hand-off", [tool("collectives")]),
        5: Stage("kernel speeds, and a sweep of tiles", [tool("kernel_times"), tool("tile_sweep")]),
    }


def run_stage(stage: Stage, environment: Mapping[str, str]) -> Result:
    """Each command has its own process, since a faulty kernel spoils the whole CUDA context."""
    started = time.monotonic()
    verdict = "passed"
    lines = list[str]()
    deadline = time.time() + stage.seconds
    environment = {**environment, "GPU_CHECK_DEADLINE": str(deadline)}
    for command in stage.commands:
        try:
            if _run(command, environment, deadline - time.time(), lines):
                verdict = "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            break
    return Result(verdict, time.monotonic() - started, "".join(lines))


def seconds_left() -> float:
    """Of the stage that started this process."""
    return float(os.environ.get("GPU_CHECK_DEADLINE", "inf")) - time.time()


def _run(command: Command, environment: Mapping[str, str], limit: float, lines: list[str]) -> int:
    process = subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
        # A shell's background job ignores SIGINT, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def copy_output() -> None:
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="", flush=True)

    copying = threading.Thread(target=copy_output, daemon=True)
    copying.start()
    try:
        return process.wait(limit)
    finally:
        _stop(process)
        copying.join(_LAST_WORDS_SECONDS)


def _stop(process: subprocess.Popen[str]) -> None:
    """An interrupt first, so that Python says where it was. Nothing may keep the GPU."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_LAST_WORDS_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
