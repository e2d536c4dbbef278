"""The parts of `make gpu-check`. `make release-check` runs it whole, from the bundle."""

import json
import os
import re
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from baton_engine.config.memory import GIB
from baton_kernels.gpu import TritonOps
from baton_kernels.gpu.target import Target
from baton_kernels.gpu.tiles import TILES_FILE, Tile, tiles_file_with, tiles_for
from baton_kernels.workloads import TOY, Sizes
from tests.support.expected import Recorded
from tests.support.oracle import oracle
from tools.gpu_check import __main__ as gpu_check
from tools.gpu_check import collectives, step_times, tile_sweep
from tools.gpu_check.stages import Stage, run_stage


def python(code):
    return ["-c", code]


def test_stages_go_on_after_a_failure_and_share_one_report(tmp_path, monkeypatch):
    report = tmp_path / "report.txt"

    def check(stages, *numbers):
        monkeypatch.setattr(gpu_check, "stages", lambda device: stages)
        monkeypatch.setattr(gpu_check, "describe_machine", lambda *_: "a machine")
        monkeypatch.setattr(gpu_check, "unpack_wheels", lambda folder: None)
        monkeypatch.setattr(sys, "argv", ["", f"--report={report}", *numbers])
        with pytest.raises(SystemExit) as ending:
            gpu_check.main()
        return ending.value.code, report.read_text()

    crashes = Stage("first", [python("import os; os.abort()"), python("print('went on')")])
    passes = Stage("second", [python("import baton_core; print('µs')")])
    failed, text = check({1: crashes, 2: passes})
    assert failed and re.match(r"Stage 1, first: FAILED.*\nStage 2, second: passed", text)
    assert "Aborted" in text and "went on" in text and "a machine" in text

    failed, text = check({1: replace(crashes, commands=[python("")]), 2: crashes}, "1")
    assert not failed and re.match(r"Stage 1, first: passed.*\nStage 2, second: passed", text)
    assert "µs" in text and "Aborted" not in text


def test_a_stage_that_hangs_is_ended_with_its_children():
    spawn = (
        "import subprocess as s; c = s.Popen(['sleep', '99']); print(c.pid, flush=True); c.wait()"
    )
    result = run_stage(Stage("hangs", [python(spawn), python("print('late')")], 3), os.environ)
    assert result.verdict == "TIMED OUT" and "late" not in result.output
    assert "KeyboardInterrupt" in result.output
    child = int(result.output.split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_recorded_answers_are_the_oracles_and_no_others_are_made_up(v32, tmp_path):
    recording, replaying = Recorded(tmp_path, oracle(v32)), Recorded(tmp_path)
    recording.logits([3, 4, 5])
    assert torch.equal(replaying.logits([3, 4, 5]), oracle(v32).logits([3, 4, 5]))
    with pytest.raises(AssertionError, match="make gpu-bundle"):
        replaying.logits([3, 4, 6])


def test_the_timed_steps_run_at_toy_sizes(capsys):
    step_times.main(torch.device("cpu"))
    output = capsys.readouterr().out
    assert len(re.findall(r"^(decode|prefill).*: [\d.]+ ms", output, re.M)) == 4
    assert len(re.findall(r"% .* µs", output)) == 4 * 10


def test_the_timed_steps_at_the_real_widths_fit_an_h100():
    rehearsal = step_times.REAL.rehearsal(arch=90)
    assert [trace.graphs for trace in rehearsal.steps.values()] == [2, 2, 2, 0]
    needed = max(trace.peak_bytes for trace in rehearsal.steps.values())
    assert needed + 12 * GIB < rehearsal.free_bytes  # loading holds a layer's experts twice


@pytest.mark.slow
def test_the_collectives_run_over_gloo(capfd):
    collectives.main("cpu")
    output = capfd.readouterr().out
    assert output.count("are right") == 2 and "arrives whole" in output


def test_every_tile_that_serving_uses_is_swept_at_the_real_widths():
    target = Target(90, 132)
    for work in target.tiles.keys() - {"float32"}:
        assert next(tile_sweep.candidates_for(target, Sizes(), [work]), None), work


def test_the_sweep_takes_the_fastest_tile_that_is_right(monkeypatch):
    """The clock is scripted, and the fastest tile of all is made to give a wrong result."""
    ops = TritonOps(torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    work = "attention, few rows"
    present = ops.target.tiles[work]
    right, wrong = present._replace(warps=8), present._replace(columns=32)
    times, attend = {right: 0.5, wrong: 0.1}, TritonOps.attention
    monkeypatch.setattr(tile_sweep, "seconds_of", lambda *_: times.get(ops.target.tiles[work], 1))
    monkeypatch.setattr(
        TritonOps,
        "attention",
        lambda ops, *operands: attend(ops, *operands) * (1 + (ops.target.tiles[work] == wrong)),
    )
    candidates = list(tile_sweep.candidates_for(ops.target, TOY, [work]))
    tile_sweep.time_all(candidates, ops, TOY)
    assert tile_sweep.winners(candidates) == {work: right}
    assert [each.tile for each in candidates if each.objection] == [wrong]


def test_winners_are_data_for_one_architecture_under_one_triton(tmp_path, monkeypatch):
    assert tiles_file_with(90, {}) == TILES_FILE.read_text()
    before, winner = {arch: tiles_for(arch) for arch in (90, 100)}, Tile(64, 256, 4, 3)
    tuned = tmp_path / "tiles.json"
    tuned.write_text(tiles_file_with(90, {"product": winner}))
    assert json.loads(tuned.read_text())["sm_90"] == json.loads(TILES_FILE.read_text())["sm_90"]

    monkeypatch.setattr("baton_kernels.gpu.tiles.TILES_FILE", tuned)
    assert Target(90, 132).tiles == before[90] | {"product": winner}
    assert Target(100, 148).tiles == before[100]
    monkeypatch.setattr("triton.__version__", "3.99.0")
    assert Target(90, 132).tile("product", torch.bfloat16) != winner
