"""Each supported torch, with the Triton that it installs, as on a GPU image without the GPU."""

import os
import shutil
import sys

import pytest

from baton_core.network import free_port
from baton_kernels.stacks import PYTHONS, TRITON_OF_TORCH, release
from tests.mesh.test_real_models import harbour_log
from tests.release.environments import run, running, wait_until_healthy
from tests.support.mesh import Gateway

OLDEST = next(iter(TRITON_OF_TORCH))
REFERENCE = "2.13"  # the rest of the suite runs on it
# What a usual GPU image has. Some are too old for Baton, and the bundle has to take their place.
IMAGE = [
    *("transformers==5.17.0", "grpcio<1.86", "protobuf<7", "aiohttp", "httpx", "hypothesis"),
    *("prometheus-client", "psutil", "pytest", "pytest-benchmark", "pytest-cov", "uvloop"),
]


@pytest.fixture(scope="module")
def bundle(clone):
    run(sys.executable, "-m", "tools.gpu_check.bundle", PYTHONS[-1], cwd=clone)
    return clone / "gpu-bundle"


@pytest.fixture(scope="module")
def newest_python(tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip(f"micromamba is needed, to fetch Python {PYTHONS[-1]}")
    prefix = tmp_path_factory.mktemp("python") / "prefix"
    options = "--quiet", "--yes", "--channel=conda-forge", f"--prefix={prefix}"
    run("micromamba", "create", *options, f"python={PYTHONS[-1]}")
    return prefix / "bin" / "python"


@pytest.fixture(scope="module", params=[each for each in TRITON_OF_TORCH if each != REFERENCE])
def stack(request, newest_python, tmp_path_factory):
    """The release of torch, and the `bin` folder of an environment with its CUDA build."""
    torch, folder = request.param, tmp_path_factory.mktemp("stack")
    run(newest_python, "-m", "venv", folder)
    others = IMAGE if torch == OLDEST else ["numpy", "pytest"]
    run(folder / "bin" / "pip", "install", "--no-compile", f"torch=={torch}.*", *others)
    triton = run(folder / "bin" / "python", "-c", "import triton; print(triton.__version__)")
    assert release(triton) == TRITON_OF_TORCH[torch]
    yield torch, folder / "bin"
    shutil.rmtree(folder)  # several GB


def test_gpu_check_passes_from_the_bundle(stack, bundle, clone, tmp_path):
    """Stage 1 compiles every launch that the kernel tests make."""
    torch, programs = stack
    run("git", "clone", clone, tmp_path)
    shutil.copytree(bundle, tmp_path / bundle.name)
    offline = {"PATH": f"{programs}:{os.defpath}", "HOME": str(tmp_path), "PIP_NO_INDEX": "1"}
    stages = "1 2 3 4 5" if torch == OLDEST else "1 4"
    print(run("make", "gpu-check", "DEVICE=cpu", f"STAGES={stages}", cwd=tmp_path, env=offline))
    summary = (tmp_path / "gpu-report.txt").read_text().partition("\n\n")[0]
    assert summary.count(": passed") == len(stages.split())


def test_make_serve_answers_on_the_cpu_kernels_and_baton_kernels_passes(stack, clone, tmp_path):
    torch, programs = stack
    run("git", "clone", clone, tmp_path)
    (programs.parent / ".torch").touch()
    gateway = Gateway(port := free_port())
    command = "make", "serve", f"VENV={programs.parent}", f"ARGS=--port={port}"
    with running(*command, cwd=tmp_path) as process:
        wait_until_healthy(gateway, process)
        question = f"{harbour_log()}\n\nWhat is the lighthouse keeper's cat called?"
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
        reply = gateway.http.post("/v1/chat/completions", json=body | {"max_tokens": 30}).json()
        assert "Marmalade" in reply["choices"][0]["message"]["content"]
        assert gateway.total("kv_bytes_received") > 0
        assert all(worker["batch_invariant"] for worker in gateway.workers())  # the C++ kernels
    assert f"torch {torch}." in run(programs / "baton", "doctor")
    print(run(programs / "baton", "kernels"))
