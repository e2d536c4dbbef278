"""Run the checks that need a GPU, from a bare copy of the tree, and write gpu-report.txt."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.gpu_check.paths import REPORT, ROOT, packages_for
from tools.gpu_check.report import add_to_report, headline
from tools.gpu_check.stages import run_stage, stages


def unpack_wheels(folder: Path) -> None:
    archive = packages_for(f"{sys.version_info.major}.{sys.version_info.minor}")
    if archive.exists():
        shutil.unpack_archive(archive, folder)


def environment_for(device: str, wheels: Path) -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    sources = [ROOT / each for each in project["tool"]["setuptools"]["packages"]["find"]["where"]]
    path = [*sources, ROOT, wheels, os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "COLUMNS": "140",
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
    }
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def describe_machine(device: str, environment: dict[str, str]) -> str:
    command = [sys.executable, "-m", "tools.gpu_check.machine", device]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", type=int, help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=REPORT)
    args = parser.parse_args()
    known = stages(args.device)
    if not known.keys() >= set(args.stages):
        parser.error(f"the stages are 1 to {len(known)}")

    results = {}
    with TemporaryDirectory() as wheels:
        unpack_wheels(Path(wheels))
        environment = environment_for(args.device, Path(wheels))
        machine = describe_machine(args.device, environment)
        print(machine)
        for number in args.stages or known:
            print(f"\nStage {number}, {known[number].title}", flush=True)
            results[number] = run_stage(known[number], environment)
            add_to_report(args.report, number, known[number].title, machine, results[number])
    print()
    for number, result in results.items():
        print(headline(number, known[number].title, result))
    print(f"The report is {args.report}")
    sys.exit(any(result.verdict != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
