"""Where the bundle, the tests and the results lie."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "gpu-bundle"
EXPECTED = BUNDLE / "expected"
REPORT = ROOT / "gpu-report.txt"
TUNED_TILES = ROOT / "gpu-tiles.json"
KERNEL_TESTS = ["tests/engine/test_gpu.py", "tests/kernels/triton"]


def packages_for(python_version: str) -> Path:
    return BUNDLE / f"packages-{python_version}.tar.xz"
