"""Gather what an offline machine with torch, Triton and pytest lacks for `make gpu-check`."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.gpu_check.paths import BUNDLE, EXPECTED, KERNEL_TESTS, ROOT, packages_for

_MOST_BYTES = 55 * 2**20
_LEFT_OUT = ("torch", "nkeys")  # nkeys has no wheel, and only --nats-creds needs it
# Others' dependencies: one that only speeds up downloads, and what comes with torch and pytest.
_SPARE_WHEELS = ["hf_xet", "filelock", "fsspec", "pygments", "pytest"]
_TEST_TOOLS = [
    "httpx",
    "pyyaml",
    "pytest-asyncio",
    "pytest-instafail",
    "pytest-timeout",
    "pytest-xdist",
]
_NUMPY = "numpy<2.4"  # Triton 3.6's interpreter needs a conversion that 2.4 removed
# pip takes no older glibc's wheels than those that are named. 2.31 is Ubuntu 20.04's.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]


def download_wheels(python_version: str, folder: Path) -> None:
    """Also those that a GPU image usually has, since its copies may be too old."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [each for each in project["dependencies"] if not each.startswith(_LEFT_OUT)]
    options = [f"--platform={platform}" for platform in _PLATFORMS]
    options += [f"--python-version={python_version}", f"--dest={folder}"]
    _run(
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        *options,
        *requirements,
        *_TEST_TOOLS,
        _NUMPY,
    )
    for name in _SPARE_WHEELS:
        for wheel in folder.glob(f"{name}-*"):
            wheel.unlink()


def pack_wheels(folder: Path, archive: Path) -> None:
    """A wheel is a zip of what goes on the path. One xz of them all is a third smaller."""
    contents = folder / "contents"
    for wheel in list(folder.glob("*.whl")):
        shutil.unpack_archive(wheel, contents, "zip")
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(contents, ".")


def record_expected_values() -> None:
    _run("pytest", "-q", f"--expected={EXPECTED}", "--record-expected", *KERNEL_TESTS)


def _run(module: str, *arguments: str) -> None:
    if subprocess.call([sys.executable, "-m", module, *arguments], cwd=ROOT):
        shutil.rmtree(BUNDLE, ignore_errors=True)  # half a bundle would fail far from here
        sys.exit(f"{module} failed, so there is no bundle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_version", help="that of the GPU machine, such as 3.12")
    python_version = parser.parse_args().python_version
    shutil.rmtree(BUNDLE, ignore_errors=True)
    with TemporaryDirectory() as folder:
        download_wheels(python_version, Path(folder))
        pack_wheels(Path(folder), packages_for(python_version))
    record_expected_values()
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(f"{BUNDLE.name}/ holds {size / 2**20:.1f} MiB, for Python {python_version}")
    if size > _MOST_BYTES:
        sys.exit(f"that is above the limit of {_MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
